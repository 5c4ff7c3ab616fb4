# yaml-language-server: $schema=../schemas/policy.schema.json
# After a loss, go on with the slices that are left, and grow back as they return.
version: 1
extends: pause_resume   # a bundled name or a relative path; mappings merge key by key

slices:
  min: 1                # sizes that do not divide your state are ruled out for you
  stable_for: 0s        # raise this if a slice may flap: each growth costs a save and a restore

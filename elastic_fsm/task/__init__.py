"""What an exported job runs on each node: a keeper, and the user's script as its child.

Job files outlive a release, so their flags and variables must stay as they are.
"""

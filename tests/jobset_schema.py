"""A JSON schema for the JobSet fields that the export writes. It rejects every other field.

JobSet's own definition (its CRD) is 800 KB, so the repository does not carry it. When the export gains a field, add it
here, and run `test_export.py` once with `JOBSET_CRD` set to the path of the definition: a test then compares the two.
"""

API_VERSION = "jobset.x-k8s.io/v1alpha2"

STRING = {"type": "string"}
BOOLEAN = {"type": "boolean"}
INTEGER = {"type": "integer"}


def fields(*required, **properties):
    return {"type": "object", "properties": properties, "required": list(required), "additionalProperties": False}


def list_of(item):
    return {"type": "array", "items": item}


def one_of(*values):
    return STRING | {"enum": list(values)}


CONTAINER = fields(
    "name",
    name=STRING,
    image=STRING,
    command=list_of(STRING),
    args=list_of(STRING),
    env=list_of(
        fields("name", name=STRING, value=STRING, valueFrom=fields(fieldRef=fields("fieldPath", fieldPath=STRING)))
    ),
    volumeMounts=list_of(fields("name", "mountPath", name=STRING, mountPath=STRING, subPath=STRING)),
)

POD = fields(
    "containers",
    restartPolicy=one_of("Never"),  # the only value that a Job with a pod failure policy allows
    terminationGracePeriodSeconds=INTEGER,
    containers=list_of(CONTAINER),
    volumes=list_of(fields("name", name=STRING, persistentVolumeClaim=fields("claimName", claimName=STRING))),
)

POD_FAILURE_RULE = fields(
    "action",
    action=one_of("FailJob"),
    onPodConditions=list_of(fields("type", type=STRING, status=STRING)),
    onExitCodes=fields("operator", "values", operator=one_of("In", "NotIn"), values=list_of(INTEGER)),
)

JOB = fields(
    "template",
    activeDeadlineSeconds=INTEGER,
    completionMode=one_of("Indexed"),
    completions=INTEGER,
    parallelism=INTEGER,
    backoffLimit=INTEGER,
    podFailurePolicy=fields("rules", rules=list_of(POD_FAILURE_RULE)),
    template=fields(spec=POD),
)

JOBSET_FAILURE_RULE = fields(
    "name",
    "action",
    name=STRING,
    action=one_of("FailJobSet", "RestartJobSet", "RestartJobSetAndIgnoreMaxRestarts"),
    onJobFailureReasons=list_of(STRING),
    onJobFailureMessagePatterns=list_of(STRING),
)

JOBSET = fields(
    "apiVersion",
    "kind",
    "metadata",
    "spec",
    apiVersion=one_of(API_VERSION),
    kind=one_of("JobSet"),
    metadata=fields("name", name=STRING),
    spec=fields(
        network=fields(enableDNSHostnames=BOOLEAN, publishNotReadyAddresses=BOOLEAN),
        failurePolicy=fields(
            maxRestarts=INTEGER,
            restartStrategy=one_of("Recreate", "BlockingRecreate"),
            rules=list_of(JOBSET_FAILURE_RULE),
        ),
        replicatedJobs=list_of(
            fields("name", "template", name=STRING, replicas=INTEGER | {"minimum": 0}, template=fields(spec=JOB))
        ),
    ),
)


def disagreements(ours, official, path="JobSet"):
    """Yields each place where our schema accepts something that the official one does not."""
    if ours["type"] != official["type"]:
        yield f"{path} has the type {official['type']}"
        return
    if "enum" in official and not ("enum" in ours and set(ours["enum"]) <= set(official["enum"])):
        yield f"{path} allows only {official['enum']}"
    if ours.get("minimum") != official.get("minimum"):
        yield f"{path} has the minimum {official.get('minimum')}"
    if missing := set(official.get("required", ())) - set(ours.get("required", ())):
        yield f"{path} requires {sorted(missing)}"
    if "items" in ours:
        yield from disagreements(ours["items"], official["items"], f"{path}[]")
    if "properties" in official:  # the definition leaves the fields of `metadata` to Kubernetes
        for name, field in ours["properties"].items():
            if name in official["properties"]:
                yield from disagreements(field, official["properties"][name], f"{path}.{name}")
            else:
                yield f"{path} has no field {name}"

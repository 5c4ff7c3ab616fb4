"""The script that `notifications.py` runs. It checks one URL, and sends to it if the request has a body.

It imports nothing of this package, so that it starts quickly.
"""

import json
import signal
import sys

BAD_URL = 3
NOT_SENT = 4

# These render Markdown in what Apprise sends them as plain text.
_ALWAYS_MARKDOWN = frozenset({"Discord", "Guilded", "Mattermost", "Zulip"})


def _main() -> int:
    # It keeps its own time limit, so it may outlive the run and still deliver the ending.
    signal.signal(signal.SIGALRM, signal.SIG_DFL)
    signal.alarm(int(sys.argv[1]))
    request = json.load(sys.stdin)
    from apprise import Apprise, NotifyFormat
    from apprise.conversion import convert_between

    services = Apprise()
    if not services.add(request["url"]):
        return BAD_URL
    if "body" not in request:
        return 0
    code = 0
    for service in services:
        body = request["body"]
        if service.service_name in _ALWAYS_MARKDOWN and service.resolve_format(NotifyFormat.TEXT) == NotifyFormat.TEXT:
            body = convert_between(NotifyFormat.TEXT, NotifyFormat.MARKDOWN, body)
        # Only when it is told that the body is text does Apprise escape it for HTML, Markdown and Slack.
        if not Apprise(service).notify(body, request["title"], request["type"], body_format=NotifyFormat.TEXT):
            code = NOT_SENT
    return code


if __name__ == "__main__":
    sys.exit(_main())

import json

from tests.topology.support import findings, policies


def test_text_json_and_mermaid_name_the_flag_and_keep_names_as_text(site):
    site.add_org(1, 'a"]\nclick\x1b', custom_event_deliver=True)
    site.add_org(2, "Fair-Wages", push="sqs")
    no_broker = {"RABBITMQ_ENDPOINT": None}

    def show(*args):
        return site.orgpipes("show", "--org", "1", *args, env=no_broker).stdout

    assert show().splitlines() == [
        r'org 1 (a"]\nclick\x1b): action schema v2, retry after 30 s',
        "  org.1.event -> cus.1.deliver   #         custom_event_deliver",
        "  org.1.event -> system.deliver  system.*  systemDeliver",
    ]
    (org,) = json.loads(show("--format", "json"))["orgs"]
    assert org["routes"][0] == {
        "source": "org.1.event",
        "destination": "cus.1.deliver",
        "key": "#",
        "reason": "custom_event_deliver",
    }
    assert show("--format", "mermaid").splitlines()[2:4] == [
        '  subgraph org1["org 1, a#34;#93;#92;nclick#92;x1b"]',
        '    n1(["org.1.event"]) -->|"custom_event_deliver"| n2["cus.1.deliver"]',
    ]
    assert "no org 3" in site.orgpipes("show", "--org", "3", check=False).stderr
    assert site.orgpipes("show", "--org", "fair-wages", env=no_broker).stdout.startswith("org 2 (Fair-Wages)")


def test_rabbitmq_imports_the_definitions(site):
    site.add_org(1, custom_action_deliver=True)

    definitions = site.orgpipes("show", "--format", "definitions").stdout
    site.api.post("definitions", json=json.loads(definitions)).raise_for_status()

    assert site.bindings() == {
        ("org.1.deliver", "cus.1.deliver", "#"),
        ("org.1.event", "system.deliver", "system.*"),
        ("org.1.fail", "org.1.fail", ""),
        ("org.1.retry", "cus.1.deliver", "cus.1.deliver"),
    }
    assert policies(site) == {"orgpipes-retry": (r"^org\.(1)\.fail$", {"message-ttl": 30_000})}
    assert findings(site) == {("owner-unrecorded", "org id 1")}  # only a deploy writes the records

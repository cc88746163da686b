"""Reading /metrics, for the tests and the benchmarks."""

from prometheus_client.parser import text_string_to_metric_families

from testkit.stack import ADMIN


def samples_in(text):
    return [sample for family in text_string_to_metric_families(text) for sample in family.samples]


async def scrape(server, headers=None):
    """Return the samples of a `Stack`."""
    response = await server.http.get("/metrics", headers=headers)
    assert response.status_code == 200, response.text
    return samples_in(response.text)


def total(samples, name, **labels):
    """Add up the samples of one metric that have `labels`. There must be one at least."""
    found = [x.value for x in samples if x.name == name and labels.items() <= x.labels.items()]
    assert found, (name, labels)
    return sum(found)


async def new_key(server, name, **settings):
    """Create a key on a `Stack`, and return the headers that carry it."""
    response = await server.http.post(
        "/fma/v1/keys", json={"name": name, **settings}, headers=ADMIN
    )
    return {"authorization": f"Bearer {response.json()['key']}"}

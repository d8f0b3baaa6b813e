import pytest

from tests.controller.support import manifest


@pytest.mark.parametrize("transform", [lambda item: item["absent"], lambda item: None])
async def test_a_failed_transform_keeps_no_content(
    fake_apiserver, kcache_client, transform, caplog
):
    def create(name):
        secret = manifest(name, kind="Secret", annotations={"last-applied": "c2VjcmV0"})
        return fake_apiserver.objects.create(secret | {"data": {"password": "c2VjcmV0"}})

    stored = [create("listed")]
    secrets = await kcache_client.lister("secrets", raw=True, transform=transform)
    stored.append(create("watched"))
    await kcache_client.wait_caught_up()
    identity = ("name", "namespace", "uid", "resourceVersion")
    assert secrets.list() == [
        {"apiVersion": "v1", "kind": "Secret"}
        | {"metadata": {name: each["metadata"][name] for name in identity}}
        for each in stored
    ]
    assert "transform failed" in caplog.text
    assert "c2VjcmV0" not in caplog.text

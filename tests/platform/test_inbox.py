import uuid

import fsspec
import pytest

from firstlight.data.log import EventLog
from firstlight.errors import InputError
from firstlight.home import Home
from firstlight.jobs.inbox import Inbox
from firstlight.jobs.runs import epoch

HEADER = "timestamp,uid,item_id,kind\n"


@pytest.fixture(params=["folder", pytest.param("s3", marks=pytest.mark.slow)])
def address(request, tmp_path, monkeypatch):
    if request.param == "folder":
        yield str(tmp_path / "drop")
        return
    from moto.server import ThreadedMotoServer

    server = ThreadedMotoServer("127.0.0.1", 0, verbose=False)
    server.start()
    monkeypatch.setenv("AWS_ENDPOINT_URL", "http://{}:{}".format(*server.get_host_and_port()))
    for name, value in {"ACCESS_KEY_ID": "test", "SECRET_ACCESS_KEY": "test", "EC2_METADATA_DISABLED": "true"}.items():
        monkeypatch.setenv(f"AWS_{name}", value)
    fsspec.get_filesystem_class("s3").clear_instance_cache()
    bucket = f"s3://{uuid.uuid4()}"
    fsspec.filesystem("s3").mkdir(bucket)
    yield f"{bucket}/exports"
    server.stop()


def test_an_inbox_gives_each_finished_file_once(home, address):
    def drop(name, *users, text=""):
        with fsspec.open(f"{address}/{name}", "w") as file:
            file.write(text or HEADER + "".join(f"2026-01-05T09:10:00Z,{user},a,impression\n" for user in users))

    (home.path / "firstlight.toml").write_text(f"""[platform]
inbox = "{address}/"
marker = "events/dt=%Y-%m-%d/%H/_SUCCESS"
import_options.events.mapping = {{user_id = "uid"}}""")
    inbox = Inbox(Home.open(home.path))
    with pytest.raises(InputError, match="does not exist"):
        inbox.import_new()

    drop("items/all.csv", text="item_id,published_at\na,2026-01-05T00:00:00Z\n")
    drop("events/dt=2026-01-05/09/part-0.csv", "u1", "u2")
    for unfinished in ("part-1.csv.tmp", ".part-1.csv", "_temporary/part-1.csv"):
        drop(f"events/dt=2026-01-05/09/{unfinished}", "nobody")
    assert not inbox.is_complete(epoch("2026-01-05T10:00"))
    assert inbox.import_new() == {"items": 1}

    drop("events/dt=2026-01-05/09/_SUCCESS", text="\n")
    drop("events/dt=2026-01-05/10/part-0.csv", "nobody")
    assert [inbox.is_complete(epoch(f"2026-01-05T{at}")) for at in ("10:00", "10:59", "11:00")] == [True, True, False]
    assert inbox.import_new() == {"events": 2}
    assert inbox.import_new() == {}

    drop("events/dt=2026-01-05/09/part-0.csv", "u1", "u2", "u3")
    drop("events/late.csv", text=HEADER + "yesterday,u4,a,impression\n")
    with pytest.raises(InputError, match=f"{address}/events/late.csv, line 2"):
        inbox.import_new()
    drop("events/late.csv", "u4")
    assert inbox.import_new() == {"events": 2}
    assert sorted(EventLog(home).read("events")["user_id"].to_pylist()) == ["u1", "u2", "u3", "u4"]

import fcntl
from concurrent.futures import ThreadPoolExecutor

from kimo.stack import programs


def test_a_cached_program_does_not_wait_for_the_download_of_another(tmp_path, monkeypatch):
    monkeypatch.setenv("KIMO_CACHE", str(tmp_path))
    (tmp_path / "bubblewrap").mkdir(), (tmp_path / "bubblewrap/complete").touch()
    with ThreadPoolExecutor(1) as thread, (tmp_path / "lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        assert thread.submit(programs.fetch, "bubblewrap").result(30) == tmp_path / "bubblewrap/bin"

"""`kcache run` in a shell with job control, as process 1, and when it is killed."""

import http.client
import os
import select
import shlex
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import pytest

from tests.run.running import running

RUN = [sys.executable, "-m", "kcache", "run", "--"]
LOGIN = "import os, sys; os.login_tty(os.dup(0)); os.execvp(sys.argv[1], sys.argv[1:])"
AS_PROCESS_1 = ["unshare", "--map-current-user", "--pid", "--kill-child"]
PIPES = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
linux = pytest.mark.skipif(sys.platform != "linux", reason="it needs real-time signals")


@pytest.fixture(autouse=True)
def _configured(fake_apiserver, monkeypatch):
    monkeypatch.setenv("KUBECONFIG", str(fake_apiserver.kubeconfig))


class Shell:
    """An interactive bash in a terminal."""

    def __init__(self, keyboard):
        self._keyboard, self._screen = keyboard, ""

    def type(self, keys, *, expect):
        os.write(self._keyboard, keys.encode())
        while expect not in self._screen:
            assert select.select([self._keyboard], [], [], 60)[0], self._screen
            self._screen += os.read(self._keyboard, 4096).decode()
        self._screen = self._screen.partition(expect)[2]

    def start(self, *command):
        self.type(f"{shlex.join([*RUN, *command])}\n", expect="READY")


@pytest.fixture
def shell():
    keyboard, terminal = os.openpty()
    command = [sys.executable, "-c", LOGIN, "bash", "--norc", "--noediting", "+o", "history"]
    environment = os.environ | {"PS1": "prompt> ", "LC_ALL": "C"}
    with subprocess.Popen(command, stdin=terminal, env=environment):
        os.close(terminal)
        try:
            (shell := Shell(keyboard)).type("", expect="prompt> ")
            yield shell
        finally:
            os.close(keyboard)  # The hang-up ends the shell and its jobs.


def python(code):
    """In capitals, so that its output differs from the terminal's echo of what was typed."""
    say = "import os, signal; say = lambda text: print(text.upper(), flush=True)"
    return sys.executable, "-Sc", f"{say}; {code}"


@pytest.mark.parametrize(
    ("code", "keys"),
    [
        pytest.param("say('ready')", "\x1a", id="by Ctrl-Z"),
        pytest.param("say('ready'); signal.raise_signal(signal.SIGTSTP)", "", id="by itself"),
        pytest.param(
            "signal.signal(signal.SIGTTOU, signal.SIG_IGN); os.setpgid(0, 0);"
            " os.tcsetpgrp(0, os.getpid()); say('ready'); signal.raise_signal(signal.SIGSTOP)",
            "",
            id="as a shell that has taken the terminal",
        ),
    ],
)
def test_a_stopped_command_gives_the_terminal_back_and_goes_on_after_fg(shell, code, keys):
    shell.start(*python(f"{code}; say(input()); os._exit(5)"))
    shell.type(keys, expect="Stopped")
    shell.type("fg; echo status $?\n", expect="-m kcache")
    shell.type("hello\n", expect="HELLO")
    shell.type("", expect="status 5")


def test_the_proxy_goes_on_if_the_command_does_not_heed_ctrl_z(shell):
    refuse = "signal.signal(signal.SIGTSTP, lambda *_: say('no'))"
    shell.start(*python(f"{refuse}; say('ready'); input(); os._exit(5)"))
    shell.type("\x1a", expect="NO")
    shell.type("\n", expect="prompt> ")
    shell.type("echo status $?\n", expect="status 5")


def test_ctrl_c_reaches_a_command_that_has_left_the_group(shell):
    shell.start(*python("os.setpgid(0, 0); signal.alarm(100); say('ready'); signal.pause()"))
    shell.type("\x03", expect="prompt> ")
    shell.type("echo status $?\n", expect="status 130")


@linux
def test_every_signal_passes_through_and_none_stops_the_proxy():
    numbers = [signal.SIGTTIN, signal.SIGTSTP, signal.SIGCONT, signal.SIGABRT, signal.SIGRTMIN + 3]
    code = f"""if True:
        import signal
        numbers = {list(map(int, numbers))}
        print(signal.pthread_sigmask(signal.SIG_BLOCK, numbers), flush=True)
        for _ in numbers:
            print(signal.sigtimedwait(numbers, 60).si_signo, flush=True)
    """
    with subprocess.Popen([*RUN, sys.executable, "-c", code], process_group=0, **PIPES) as process:
        assert process.stdout.readline() == "set()\n"
        for number in numbers:
            process.send_signal(number)
            assert process.stdout.readline() == f"{number:d}\n"
    assert process.returncode == 0


def test_a_file_that_is_no_program_gives_126(tmp_path):
    (program := tmp_path / "program").touch(0o700)
    assert subprocess.run([*RUN, program], capture_output=True).returncode == 126


@pytest.fixture
def as_process_1():
    if not shutil.which("unshare") or subprocess.run([*AS_PROCESS_1, "true"]).returncode:
        pytest.skip("no PID namespace can be made here")
    return AS_PROCESS_1


def child_of(process):
    return int(Path(f"/proc/{process.pid}/task/{process.pid}/children").read_text())


def test_process_1_reaps_orphans_and_passes_signals_on(as_process_1):
    script = """
        orphan=$(sh -c 'sleep 0.1 >/dev/null & echo $!')
        while kill -0 $orphan 2>/dev/null; do sleep 0.01; done
        echo reaped by $PPID; read _
    """
    with subprocess.Popen([*as_process_1, *RUN, "sh", "-c", script], **PIPES) as process:
        assert process.stdout.readline() == "reaped by 1\n"
        os.kill(child_of(process), signal.SIGTERM)
        assert process.wait() == 128 + signal.SIGTERM


@pytest.mark.parametrize("is_process_1", [False, True])
def test_a_signal_during_the_start_ends_it_quietly(is_process_1, request, monkeypatch, tmp_path):
    os.mkfifo(kubeconfig := tmp_path / "kubeconfig")
    monkeypatch.setenv("KUBECONFIG", str(kubeconfig))
    command = [*(request.getfixturevalue("as_process_1") if is_process_1 else ()), *RUN, "true"]
    # Opening the pipe waits until kcache does so too.
    with subprocess.Popen(command, stderr=subprocess.PIPE) as process, kubeconfig.open("w"):
        if is_process_1:
            os.kill(child_of(process), signal.SIGTERM)
        else:
            process.send_signal(signal.SIGINT)
        assert (process.wait(60), process.stderr.read()) == (143 if is_process_1 else -2, b"")


@pytest.mark.slow
def test_a_killed_proxy_fails_calls_at_once_and_the_next_run_removes_its_folder(fake_apiserver):
    with running(fake_apiserver.kubeconfig) as killed, running(fake_apiserver.kubeconfig) as other:
        folders = [Path(each.environment["KCACHE_PROXY_FILE"]).parent for each in (killed, other)]
        with killed.connect() as watch:
            reply = killed.send(watch, "/api/v1/pods?watch=1")
            killed.process.kill()
            with reply, pytest.raises((ConnectionError, http.client.IncompleteRead)):
                reply.read()
        killed.process.wait()
        with pytest.raises(ConnectionRefusedError):
            killed.get("/api/v1/pods")
        subprocess.run([*RUN, "true"], check=True)
        assert [each.exists() for each in folders] == [False, True]

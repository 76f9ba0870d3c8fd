"""The bar of a long loop: when it is drawn, and when it is not."""

import io
import sys
import time

import pytest

import jointfit as jf
from jointfit import progress
from jointfit.cli import checking
from jointfit.cli.main import run
from jointfit.progress import shown, silenced


class Terminal(io.StringIO):
    def isatty(self):
        return True


def written_to(stream, monkeypatch, loop, delay=0.01):
    monkeypatch.setattr(progress, "_DELAY_SECONDS", delay)
    monkeypatch.setattr(progress, "_REFRESH_SECONDS", 0.01)
    monkeypatch.setattr(sys, "stderr", stream)
    loop()
    return stream.getvalue()


def wait_twice(what="Waiting"):
    for _ in shown(range(2), 2, what):
        time.sleep(0.2)


def test_a_long_loop_shows_its_count_even_during_its_first_step(monkeypatch):
    text = written_to(Terminal(), monkeypatch, wait_twice)
    assert "Waiting" in text
    assert text.index("0/2") < text.index("1/2")
    assert "\n" not in text


def test_a_quick_loop_a_log_and_a_silenced_call_show_nothing(monkeypatch):
    assert written_to(Terminal(), monkeypatch, wait_twice, delay=60) == ""
    assert written_to(io.StringIO(), monkeypatch, wait_twice) == ""
    assert written_to(Terminal(), monkeypatch, silenced()(wait_twice)) == ""


def test_only_the_outermost_loop_has_a_bar_and_an_error_frees_the_line(monkeypatch):
    def nested():
        for _ in shown(range(2), 2, "Outer"):
            wait_twice("Inner")
            raise KeyError

    def fail_and_go_on():
        with pytest.raises(KeyError):
            nested()
        wait_twice("Later")

    text = written_to(Terminal(), monkeypatch, fail_and_go_on)
    assert "Outer" in text
    assert "Inner" not in text
    assert "Later" in text


@pytest.mark.parametrize("quiet", [False, True])
def test_a_command_is_silent_under_quiet(monkeypatch, quiet):
    def load(path):
        wait_twice()
        raise jf.InputError("That is all.")

    monkeypatch.setattr(checking, "load_fit", load)
    text = written_to(
        Terminal(), monkeypatch, lambda: run(["check", "fit.nc"] + ["--quiet"] * quiet)
    )
    assert "That is all." in text
    assert ("Waiting" in text) != quiet


def test_a_loop_inside_a_fit_has_no_bar_of_its_own(monkeypatch):
    def sample(*_):
        wait_twice()
        raise KeyError

    def fit():
        model = jf.JointModel(events={"d": jf.Event("Surv(years, status == 'dead') ~ age")})
        with pytest.raises(KeyError):
            model.fit(jf.datasets.pbc()[1], progress=False)

    monkeypatch.setattr("jointfit.posterior.drawing.sample", sample)
    assert written_to(Terminal(), monkeypatch, fit) == ""

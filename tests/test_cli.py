"""CLI behavior common to all commands: imports, output formats, exit statuses and I/O errors."""

import csv
import io
import os
import re
import signal
import subprocess
import sys

import pytest

import vgganalyze
from vgganalyze.cli.main import COMMANDS

linux_only = pytest.mark.skipif(sys.platform != "linux", reason="uses Linux devices and signals")
PROGRAM = [sys.executable, "-m", "vgganalyze"]
ANALYSIS_COMMANDS = [
    ["compare"], ["compare", "C", "D"], ["stacks"], ["stacks", "D"], ["stacks", "conv5-8"],
    ["scales", "D"], ["explain", "D"], ["explain", "D", "conv1_1"],
]  # fmt: skip


def run_process(*arguments, env=(), **options):
    options = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE} | options
    completed = subprocess.run(
        [*PROGRAM, *map(str, arguments)], env=os.environ | dict(env), **options
    )
    assert b"Traceback" not in completed.stderr
    return completed


@pytest.mark.parametrize(
    "command_line",
    ["summary D", "diagram E --out e.svg", "memory D --train --fit 8g", "compare", "stacks D",
     "scales D", "explain D", "check D --max-params 1G", "report D --out d.html", "--help",
     "latency D", "latency D --device t4 --train --out d.svg"],
)  # fmt: skip
def test_presets_import_no_framework(command_line, tmp_path):
    completed = run_process(
        *command_line.split(), env={"PYTHONPROFILEIMPORTTIME": "1"}, cwd=tmp_path
    )
    imported = {row.split()[-1] for row in completed.stderr.decode().splitlines()}
    assert completed.returncode == 0 and "typer" in imported
    assert imported.isdisjoint({"torch", "numpy", "onnx", "keras"})


def test_version_flag_prints_the_package_version(cli):
    assert cli("--version").out == f"vgganalyze {vgganalyze.__version__}\n"


@pytest.mark.parametrize("command", COMMANDS)
def test_help_shows_an_example(cli, command):
    assert command in cli("--help").out
    assert f"  vgganalyze {command}" in cli(command, "--help").out.partition("Example")[2]


@pytest.mark.parametrize(
    ("prefix", "expected"),
    [("su", "summary"), ("summary --fo", "--format"), ("summary vgg1", "vgg16")],
)
def test_shell_completes_commands_options_and_presets(prefix, expected):
    env = {"COMP_WORDS": f"vgganalyze {prefix}", "COMP_CWORD": str(len(prefix.split()))}
    completed = run_process(env=env | {"_VGGANALYZE_COMPLETE": "complete_bash"})
    assert expected in completed.stdout.decode().split()


@linux_only
def test_broken_pipe_exits_silently_with_141():
    read_descriptor, write_descriptor = os.pipe()
    os.close(read_descriptor)
    completed = run_process("summary", "D", stdout=write_descriptor)
    os.close(write_descriptor)
    assert (completed.returncode, completed.stderr) == (141, b"")


@linux_only
def test_full_disk_exits_with_2():
    with open("/dev/full", "w") as full_device:
        stdout_run = run_process("summary", "D", stdout=full_device)
    for completed in (stdout_run, run_process("summary", "D", "--out", "/dev/full")):
        assert completed.returncode == 2 and b"No space left" in completed.stderr


@linux_only
def test_partial_write_preserves_the_existing_file(tmp_path):
    import resource

    (out := tmp_path / "d.json").write_text("precious")
    limit_file_size = lambda: resource.setrlimit(resource.RLIMIT_FSIZE, (100, 100))  # noqa: E731
    assert run_process("summary", "D", "--out", out, preexec_fn=limit_file_size).returncode == 2
    assert out.read_text() == "precious"
    assert list(tmp_path.iterdir()) == [out]


def test_invalid_input_preserves_the_existing_file(cli, tmp_path):
    (out := tmp_path / "d.txt").write_text("precious")
    assert cli("summary", "D", "--size", 16, "--out", out).status == 2
    assert out.read_text() == "precious"


@pytest.mark.parametrize(
    "command_line",
    ["summary net.txt --out net.txt", "summary net.txt+bn --out ./net.txt",
     "compare D net.txt -o net.txt", "summary net.py:build -f table --out net.py",
     "check D --baseline b.json --out b.json"],
)  # fmt: skip
def test_input_file_is_never_overwritten(cli, tmp_path, monkeypatch, command_line):
    monkeypatch.chdir(tmp_path)
    (out := tmp_path / command_line.split()[-1]).write_text("conv3-8")
    run = cli(*command_line.split())
    assert run.status == 2 and "would overwrite" in run.err
    assert out.read_text() == "conv3-8"


def test_out_rejects_unknown_suffix_and_maps_dash_to_stdout(cli, tmp_path):
    run = cli("summary", "D", "--out", tmp_path / "d.xlsx")
    assert run.status == 2 and ".csv" in run.err and not list(tmp_path.iterdir())
    assert cli("summary", "D", "--out", "-").out == cli("summary", "D").out


def test_out_creates_directories_and_rejects_unwritable_paths(cli, tmp_path):
    out = tmp_path / "new directory" / "résumé.md"
    assert cli("summary", "D", "--out", out).status == 0
    assert "138,357,544" in out.read_text(encoding="utf-8")
    for unwritable_path in (out / "below a file.md", out.parent):
        run = cli("summary", "D", "--out", unwritable_path)
        assert run.status == 2 and "Cannot write" in run.err


@linux_only
def test_sigint_exits_with_130_and_preserves_the_existing_file(tmp_path):
    (tmp_path / "slow.py").write_text("import time\nprint('ready', flush=True)\ntime.sleep(60)")
    (out := tmp_path / "out.txt").write_text("precious")
    command = [*PROGRAM, "summary", "slow.py:net", "--out", out]
    reset_sigint = lambda: signal.signal(signal.SIGINT, signal.SIG_DFL)  # noqa: E731
    with subprocess.Popen(command, cwd=tmp_path, stderr=-1, preexec_fn=reset_sigint) as child:
        assert child.stderr.readline() == b"ready\n"
        child.send_signal(signal.SIGINT)
        assert b"Traceback" not in child.stderr.read()
    assert child.returncode == 130
    assert out.read_text() == "precious"


@pytest.mark.parametrize("encoding", ["ascii", "cp1252"])
def test_output_supports_non_utf8_encodings(encoding):
    completed = run_process("summary", "D", env={"PYTHONIOENCODING": encoding})
    text = completed.stdout.decode(encoding)
    assert completed.returncode == 0 and "138,357,544" in text and "\\u" not in text


def test_no_color_disables_ansi_colors():
    terminal_env = {"FORCE_COLOR": "1", "TERM": "xterm-256color", "NO_COLOR": ""}
    assert b"38;5;" in run_process("summary", "D", env=terminal_env).stdout
    assert b"38;" not in run_process("summary", "D", env=terminal_env | {"NO_COLOR": "1"}).stdout


@pytest.mark.parametrize("command", ANALYSIS_COMMANDS, ids=" ".join)
def test_analysis_commands_render_in_every_format(cli, command, monkeypatch):
    assert cli(*command, "-f", "json").json["schema"] == 1
    rows = list(csv.DictReader(io.StringIO(cli(*command, "-f", "csv").out)))
    assert rows
    assert all("float32" in row["input"] for row in rows)
    assert "float32" in cli(*command, "-f", "markdown").out
    assert "float32" in cli(*command, "-f", "latex").out
    numbers = []
    for columns in (80, 120):
        monkeypatch.setenv("COLUMNS", str(columns))
        text = cli(*command).out
        assert max(map(len, text.splitlines())) <= columns
        numbers.append(sorted(re.findall(r"\d{1,3}(?:,\d{3})+", text)))
    assert numbers[0] == numbers[1]


def test_analysis_functions_import_no_framework_for_presets(tmp_path):
    code = (
        "import sys, vgganalyze as v\n"
        "for r in v.compare(), v.stacks('D'), v.scales('D+gap'): r.figure(), r.render()\n"
        "v.explain('D', 'fc6').render()\n"
        "sys.exit(bool({'torch', 'numpy'} & sys.modules.keys()))"
    )
    assert subprocess.run([sys.executable, "-c", code]).returncode == 0


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["stacks", "--channels", "0"], "--channels must be from 1"),
        (["stacks", "D", "--channels", "8"], "--channels is for the general table"),
        (["stacks", "--classes", "8"], "Pass a MODEL"),
        (["stacks", "conv5-8", "--out", "x.svg"], "nothing to draw"),
        (["scales", "D", "--sizes", "224,big"], "Each side in --sizes must be an integer"),
        (["scales", "D", "--sizes", ","], "--sizes takes 1 to 64 sizes"),
        (["scales", "D", "--sizes", "8", "--out", "x.svg"], "runs at none of those sizes"),
        (["explain", "D", "conv11"], "Did you mean conv1_1?"),
        (["explain", "D", "--out", "x.svg"], "This command has no figure"),
    ],
)
def test_invalid_analysis_arguments_exit_with_2_and_write_nothing(
    cli, tmp_path, monkeypatch, arguments, message
):
    monkeypatch.chdir(tmp_path)
    run = cli(*arguments)
    assert (run.status, run.out, list(tmp_path.iterdir())) == (2, "", [])
    assert message in run.err


def test_command_with_text_flags_and_choices_imports_no_pydantic():
    arguments = ["summary", "D", "--by", "kind", "--input", "1x3x32x32", "--no-cache"]
    command = [sys.executable, "-X", "importtime", "-m", "vgganalyze", *arguments]
    imports = subprocess.run(command, capture_output=True, text=True, check=True).stderr
    assert "typer" in imports
    assert "pydantic" not in imports

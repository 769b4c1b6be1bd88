"""Brings the shell and its start-up files into a template's page cache."""


def _warm_up_shell() -> None:
    import subprocess

    subprocess.run(["/bin/bash", "-l", "-c", "/bin/true"], check=True)


_warm_up_shell()
del _warm_up_shell

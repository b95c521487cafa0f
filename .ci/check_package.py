"""Install the package from a wheel and from a git URL, and use each outside the checkout."""

import subprocess
import tempfile
from pathlib import Path

from tests.support.servers import start_redis

CHECKOUT = Path(__file__).resolve().parents[1]


def run(*command: str | Path, cwd: Path) -> None:
    subprocess.run(command, cwd=cwd, check=True, timeout=180)


def main() -> None:
    with tempfile.TemporaryDirectory() as directory, start_redis() as server:
        work = Path(directory)
        run("uv", "build", "--quiet", "--out-dir", work, CHECKOUT, cwd=work)
        (wheel,) = work.glob("*.whl")
        for name, source in {"wheel": wheel, "git": f"git+{CHECKOUT.as_uri()}"}.items():
            print(f"From {name}, with {server.description}", flush=True)
            python = work / name / "bin" / "python"
            run("uv", "venv", "--quiet", name, cwd=work)
            run("uv", "pip", "install", "--quiet", "--python", python, source, cwd=work)
            run(python, "-I", CHECKOUT / ".ci" / "use_package.py", server.url, name, cwd=work)
        print("With the django extra", flush=True)
        run("uv", "pip", "install", "--quiet", "--python", python, f"{wheel}[django]", cwd=work)
        run(python, "-I", CHECKOUT / ".ci" / "use_django.py", server.url, cwd=work)


if __name__ == "__main__":
    main()

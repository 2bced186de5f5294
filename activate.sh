# shellcheck shell=sh
# `. ./activate.sh` activates .venv, and first creates it with the Python in .python-version.
# uv finds or downloads that Python. It is installed from outside the clone, where pyenv does not ask for that version.
if [ ! -e .venv ]; then
    (cd / && python3 -m pip install --quiet --upgrade --target "$OLDPWD/build/uv" uv) &&
        build/uv/bin/uv venv --quiet --seed .venv
fi && . .venv/bin/activate

# The hooks use the tools that `make quick` installs, so that they agree with CI.
repos:
  - repo: local
    hooks:
      - id: ruff-format
        name: ruff format
        entry: .venv/bin/ruff format
        language: system
        types_or: [python, pyi]
      - id: ruff-check
        name: ruff check
        entry: .venv/bin/ruff check
        language: system
        types_or: [python, pyi]
      - id: clang-format
        name: clang-format
        entry: bash -c 'PATH=build/tools/bin:$PATH clang-format -i "$@"' --
        language: system
        files: \.(c|cpp|cu|h)$

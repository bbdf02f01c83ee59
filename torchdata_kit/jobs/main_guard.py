"""Tell whether the user's script is safe to import in a spawned process."""

import ast
import inspect
import sys
import threading
import traceback


def unguarded_script() -> str | None:
    """The main script's path, if it is running a line outside ``if __name__ == "__main__":``.

    A spawned process begins by importing that script, so it would start the same job again.
    """
    main = sys.modules["__main__"]
    path: str = getattr(main, "__file__", "")
    # A notebook or a prompt has no file to import, and a package's __main__.py is never imported.
    if not path.endswith(".py") or getattr(main.__spec__, "name", "").endswith(".__main__"):
        return None
    stack = traceback.walk_stack(sys._current_frames()[threading.main_thread().ident or 0])
    lines = [line for frame, line in stack if frame.f_globals is vars(main)]
    guarded = [
        range(node.lineno, (node.end_lineno or 0) + 1)
        for node in ast.walk(ast.parse(inspect.getsource(main)))
        if isinstance(node, ast.If) and "__name__" in ast.unparse(node.test)
    ]
    return None if any(line in block for line in lines for block in guarded) else path

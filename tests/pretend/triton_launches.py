"""Issues each `kernel[grid](...)` as work, which the interpreter runs or the driver receives."""

import inspect

import triton
from quick_interpreter import quick_calls
from triton.runtime.interpreter import InterpretedFunction
from triton.runtime.jit import JITFunction

from pretend import driver
from pretend.memory import unobserved
from pretend.runtime import Work, describe


def install(patch, runtime):
    if triton.knobs.runtime.interpret == runtime.driver:
        raise RuntimeError(f"this pretend device needs TRITON_INTERPRET={int(not runtime.driver)}")
    if runtime.driver:
        driver.install(patch, runtime)
    kind = JITFunction if runtime.driver else InterpretedFunction
    run = kind.run

    def interpret(kernel, grid, args, kwargs):
        with quick_calls():
            run(kernel, *args, grid=grid, warmup=False, **kwargs)

    def launch(kernel, *args, grid, warmup, **kwargs):
        if warmup:
            return run(kernel, *args, grid=grid, warmup=True, **kwargs)
        name, card, signature = kernel.__name__, runtime.thread.card, inspect.signature(kernel.fn)
        runtime.check_pointers(name, (args, kwargs), card)
        bound = signature.bind(*args, **{k: v for k, v in kwargs.items() if k in kernel.arg_names})
        bound.apply_defaults()
        grid = (*(grid(bound.arguments) if callable(grid) else grid), 1, 1)[:3]
        compiled = received = None
        with unobserved():
            if runtime.driver:
                compiled = run(kernel, *args, grid=grid, warmup=True, **kwargs)
                with driver.receiving(compiled, bound.arguments) as launches:
                    run(kernel, *args, grid=grid, warmup=False, **kwargs)
                received = launches[0] if launches else None
            else:
                interpret(kernel, grid, args, kwargs)
        if all(grid):
            work = Work("triton", name, describe((args, kwargs)), grid=grid, launch=received)
            repeat = (lambda *_: None) if runtime.driver else interpret
            runtime.issue(card, [work], repeat, kernel, grid, args, kwargs)
        return compiled

    patch.setattr(kind, "run", launch)

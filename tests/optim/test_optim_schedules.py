"""Learning-rate schedules and hooks, beside torch's dense optimizers."""

import pytest
import torch
from torch.optim import lr_scheduler

from iofm_ext import optim

STEPS = 200
SCHEDULES = {
    "one cycle": lambda optimizer: lr_scheduler.OneCycleLR(optimizer, 0.02, total_steps=STEPS),
    "steps": lambda optimizer: lr_scheduler.StepLR(optimizer, 40, 0.3),
    "restarts": lambda optimizer: lr_scheduler.CosineAnnealingWarmRestarts(optimizer, 70),
}


@pytest.mark.parametrize("schedule", SCHEDULES)
def test_idle_rows_follow_a_schedule(schedule):
    moves = []
    for kind in (optim.Adam, torch.optim.Adam):
        torch.manual_seed(0)
        table = torch.nn.Embedding(300, 3, sparse=kind is optim.Adam)
        start, optimizer = table.weight.detach().clone(), kind(table.parameters(), lr=0.02)
        catch_up = getattr(optimizer, "catch_up", lambda *_: None)
        scheduler = SCHEDULES[schedule](optimizer)
        for ids in torch.randint(300, (STEPS, 3)):
            catch_up(ids)
            optimizer.zero_grad()
            table(ids).square().sum().backward()
            optimizer.step()
            scheduler.step()
        catch_up()
        moves.append(table.weight.detach() - start)
    assert (moves[0] - moves[1]).norm() < 0.05 * moves[1].norm()


def test_hooks_run_and_see_the_whole_state():
    weight, calls = torch.nn.Parameter(torch.ones(3)), []
    optimizer = optim.Adam([weight])
    optimizer.register_step_pre_hook(lambda *_: calls.append("before"))
    optimizer.register_step_post_hook(lambda *_: calls.append("after"))
    optimizer.register_state_dict_pre_hook(lambda _: calls.append("saving"))
    optimizer.register_state_dict_post_hook(lambda _, saved: {"nested": saved})
    optimizer.register_load_state_dict_pre_hook(lambda _, saved: saved["nested"])
    optimizer.register_load_state_dict_post_hook(lambda own: calls.append(len(own.state[weight])))
    weight.grad = torch.ones(3)
    optimizer.step()
    optimizer.load_state_dict(optimizer.state_dict())
    assert calls == ["before", "after", "saving", 3]

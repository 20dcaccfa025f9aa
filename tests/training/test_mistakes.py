"""Providers of the wrong form are refused before the first step."""

import pytest
from torch import nn

from megatron.errors import UsageError
from megatron.training import get_model
from tests.support.jobs import Layout, initialize
from tests.support.ranks import run_ranks
from tests.training.toy_job import Toy


def provide_wrong_models():
    initialize(Layout(pipeline=2).flags)
    for provider, message in [
        (lambda: Toy(), "must take pre_process and post_process"),
        (lambda **ends: nn.Linear(2, 2), "Linear needs a method set_input_tensor"),
        (lambda **ends: [Toy()], "provider returned list"),
    ]:
        with pytest.raises(UsageError, match=message):
            get_model(provider)


def test_a_model_provider_of_the_wrong_form_is_explained():
    run_ranks(2, provide_wrong_models)

"""Predicting a run's memory and speed, without a model or data. `megatron plan` is its interface.

`_job` says what is trained and how it is laid out, and `_stages` what each rank then holds.
`_memory` and `_step` price that, the latter on a `Machine`: a `_data_sheet` or `_local`.
`_search` ranks the layouts.
"""

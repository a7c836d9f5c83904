"""This package loads, saves and merges LoRA and DoRA adapters, in PEFT's format.

No layout, planner or engine knows of adapters. This package turns a wrapped model into what they
do know, which is local tensors and a layout, and the rest is an ordinary load or save. Callers
first ask `wrappers.py` whether there may be an adapter, and without one they run nothing else here.

    wrappers.py        recognizes the names and modules that PEFT and the Megatron bridges add
    model_adapters.py  reads each layer's scaling from the model, since a state dict lacks it
    selection.py       picks one adapter out of a state dict, and pairs factors with base weights
    config.py          reads and checks `adapter_config.json`
    config_builder.py  builds that config for a save
    peft_file.py       knows the names and shapes in `adapter_model.safetensors`
    expressions.py     derives a fused layer's factors from the expression of its base weight
    binding.py         joins the selection to the file, as a layout
    base_checks.py     refuses base weights that do not go with the adapter, as after PiSSA
    magnitudes.py      derives DoRA's untrained magnitudes from base weights as those are loaded
    merge.py           presents the base weights with `scale * B @ A` added, and DoRA's rows scaled
    merge_plan.py      plans which ranks send the factors and norms that others lack
    options.py         adds `adapter` and `merge_adapter` to the options of a save
    load.py            plans a load of an adapter, or of the base weights under one
    save.py            plans a save of an adapter, or of the merged model

An adapter by itself goes from selection to binding, and then needs no more memory than any load or
save. A merge never changes the model. It makes an fp32 copy of a local tensor when that is read,
of which `LocalTensors` keeps two at a time. Factors that other ranks hold come through
`engine/exchange.py`: a save reads them from the store one layer at a time, and a weight sync keeps
all that it has received until the step ends. DoRA's norms of rows that span ranks follow in a
second exchange, as one number from each rank for each row.
"""

"""`load_pretrained` and `save_pretrained`: the model folders of transformers, PEFT and mlx-lm.

`loading` and `saving` keep the ranks in step, and know a `folder`'s files. What only one library
knows is in `with_transformers` and `with_mlx_lm`, which are imported at first use.
"""

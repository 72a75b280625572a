# LoRA on a 4-bit decoder, for a small card. Needs the `qlora` extra.
quant_method: bnb
quant_bits: 4  # the tower and projector keep the recipe's type

"""`fastlook quantize` and `fastlook eval`: saving a quantized model, and measuring what it loses."""

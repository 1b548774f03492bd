"""CPU kernels: Python functions that write LLVM's vector code for one model's shapes and this processor."""

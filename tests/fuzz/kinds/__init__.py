"""The steps of the programs that each of the fuzzer's flags asks for."""

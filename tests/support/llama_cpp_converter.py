"""Runs llama.cpp's converter on tiny checkpoints, whose vocabulary it would not know: SOURCE FOLDER..."""

import sys
from pathlib import Path

if __name__ == "__main__":
    source, *folders = sys.argv[1:]
    sys.path[:0] = [source, f"{source}/gguf-py"]
    import conversion
    import gguf

    for folder in map(Path, folders):
        settings = conversion.ModelBase.load_hparams(folder, False)
        kind = conversion.get_model_class(settings["architectures"][0])
        kind.set_vocab = lambda self: None
        stored = gguf.LlamaFileType["MOSTLY_Q8_0" if folder.name.endswith("q8_0") else "ALL_F32"]
        kind(folder, stored, folder.with_suffix(".gguf")).write()

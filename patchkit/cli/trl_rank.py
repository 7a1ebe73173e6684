"""What a launcher starts in the place of TRL's script. It is run as a file, since each spells -m in its own way."""

import sys

from patchkit.cli import main

if __name__ == "__main__":
    start = sys.argv.index("run")  # DeepSpeed's launcher puts --local_rank before it, which is for TRL's script
    main([*sys.argv[start:], *sys.argv[1:start]], prog_name="patchkit")

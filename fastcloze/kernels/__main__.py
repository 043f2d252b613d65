"""`python -m fastcloze.kernels [FLAG...]` builds the library in place, with any further flags."""

import sys

from fastcloze.kernels.build import SOURCES, BuildError, build

try:
    library, notices = build(SOURCES, sys.argv[1:])
    print(*notices, f"Built {library}.", sep="\n")
except BuildError as error:
    sys.exit(f"The kernels cannot be built, because {error}.")
except OSError as error:
    sys.exit(f"The kernels cannot be written to {SOURCES}: {error.strerror}.")

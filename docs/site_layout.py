"""An MkDocs hook that lays the site out as the repository is, so that links work in both."""

from pathlib import Path

from mkdocs.structure.files import File, Files

ROOT = Path(__file__).parents[1]
PUBLISHED = ["*.md", "docs/**/*.md", "docs/**/*.svg", "examples/*.*"]


def on_files(files, config):
    theme = [file for file in files if file.src_dir != config.docs_dir]
    paths = [path.relative_to(ROOT) for pattern in PUBLISHED for path in ROOT.glob(pattern)]
    place = str(ROOT), config.site_dir, config.use_directory_urls
    return Files(theme + [File(path.as_posix(), *place) for path in paths])

"""The viewer's templates, styles and script."""

from PyInstaller.utils.hooks import collect_data_files

datas = collect_data_files("tlstore.ui")

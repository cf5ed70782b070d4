import pytest

import sh_compile
from .. import models


@pytest.fixture(scope="package")
def exported(folder_model, tmp_path_factory):
    lm = sh_compile.transform(models.pretrained(folder_model), 90, backend="eager", recall=True)
    sh_compile.export_onnx(lm, folder := tmp_path_factory.mktemp("served"))
    return folder

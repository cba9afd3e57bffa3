import huggingface_hub
import pytest

from outlast.run.data import load_tokenizer
from outlast.run.errors import UserError
from outlast.run.pretrained.files import fetch_description


@pytest.mark.parametrize(
    ("fetch", "what"), [(load_tokenizer, "the tokenizer "), (fetch_description, "model.init_from=")]
)
def test_a_failed_download_names_what_was_asked_for_and_why(monkeypatch, fetch, what):
    def refuse(name, **options):
        raise ConnectionError("401: it is gated.\nA page of headers")

    monkeypatch.setattr(huggingface_hub, "snapshot_download", refuse)
    with pytest.raises(UserError, match=rf"^{what}lab/private is .*it is gated\. A gated one"):
        fetch("lab/private")

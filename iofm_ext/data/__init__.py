"""Files and frames -> columns -> ids."""

from iofm_ext.data.cache import RowCache
from iofm_ext.data.encode.format1 import migrate_encoder
from iofm_ext.data.encoder import Encoder, UnknownTally
from iofm_ext.data.fitting import prepare
from iofm_ext.data.read.opening import open_source
from iofm_ext.data.read.source import Source
from iofm_ext.data.rows import Rows
from iofm_ext.data.settings import EncodeSettings, Reading

__all__ = [
    "EncodeSettings",
    "Encoder",
    "Reading",
    "RowCache",
    "Rows",
    "Source",
    "UnknownTally",
    "migrate_encoder",
    "open_source",
    "prepare",
]

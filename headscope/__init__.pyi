from .heads import Head as Head
from .models.loading import load_model as load_model
from .version import __version__ as __version__

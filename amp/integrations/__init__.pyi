from . import accelerate as accelerate
from . import lightning as lightning
from . import transformers as transformers

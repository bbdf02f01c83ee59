# The public names. Type checkers read this file, and so does lazy_loader.
from .loader_trainer import LoaderTrainer as LoaderTrainer
from .resume_callback import ResumeCallback as ResumeCallback

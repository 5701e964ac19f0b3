"""What a backend may know about the device. Tests make these records up."""

from typing import NamedTuple


class Hardware(NamedTuple):
    kind: str  # "cuda" for NVIDIA GPUs, else the framework's name for the device
    capability: int = 0  # 90 is Hopper
    processors: int = 1
    shared_memory: int = 0  # bytes for one thread block
    cuda: tuple[int, ...] = ()
    cudnn: tuple[int, ...] = ()
    triton: tuple[int, ...] = ()  # empty where it is not installed
    interpreted: bool = False  # Triton's interpreter runs the kernels
    cudnn_frontend: tuple[int, ...] = ()  # empty where nvidia-cudnn-frontend is not installed
    cublaslt: bool = False  # torch's copy is a shared library, which we can call

    @property
    def has_fp8(self) -> bool:
        return self.capability >= 89

    @property
    def has_microscaling(self) -> bool:
        """Whether tensor cores apply the scales of MX formats and NVFP4."""
        return self.capability >= 100

    @property
    def has_scaled_dot(self) -> bool:
        """Whether `tl.dot_scaled` compiles to those tensor cores. Elsewhere Triton decodes its tiles to BF16."""
        return self.has_microscaling and (self.capability != 121 or self.triton >= (3, 9))

    def without_triton(self) -> str | None:
        """Why Triton kernels cannot run here, if they cannot."""
        if self.kind != "cuda":
            return f"needs an NVIDIA GPU, not {self.kind}"
        if self.capability < 80:
            return f"needs SM80 or newer, not SM{self.capability}"
        return "needs Triton 3.6 or newer" if self.triton < (3, 6) else None

    def without_gluon(self) -> str | None:
        """Why our Gluon kernels cannot run here, if they cannot."""
        if reason := self.without_triton():
            return reason
        if self.capability != 90:
            return f"needs Hopper, not SM{self.capability}"
        return "cannot be interpreted" if self.interpreted else None

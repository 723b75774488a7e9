import platform

import pytest

from tests.data import encoded, picture, write_zip
from tests.kernels import run_script

PAGES_OF_AN_IMAGE = 3 * 224 * 224 // 4096


@pytest.mark.skipif(platform.libc_ver()[0] != "glibc", reason="needs glibc's allocator")
def test_a_batch_is_decoded_into_the_memory_that_the_last_one_freed(tmp_path):
    photograph = encoded(picture(0, (500, 375)), "JPEG")
    archive = write_zip(tmp_path / "a.zip", {f"{n}.jpg": photograph for n in range(640)})
    code = """
        import resource, sys, streamkit as sk
        from torchvision import transforms as T
        steps = T.Compose([T.Resize(224), T.CenterCrop(224), T.ToTensor()])
        loader = sk.Loader(sk.ImageDataset(sys.argv[1], steps), 64, num_workers=0)
        faults = [resource.getrusage(resource.RUSAGE_SELF).ru_minflt for batch in loader]
        print((faults[-1] - faults[-6]) / (5 * 64))
    """
    assert run_script(code, archive) < PAGES_OF_AN_IMAGE / 4

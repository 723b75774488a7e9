"""Each loader, set up as its own documentation advises.

A contender does its imports, then returns a function that goes from the zip to an iterable of
batches. Only that function and the passes are timed.
"""

import functools
import io
import os
import zipfile
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import torch
from PIL import Image
from torch.utils.data import DataLoader
from torchvision import transforms as T
from torchvision.datasets import ImageFolder

from benchmarks.workloads import BATCH, MEAN, STD

WORKERS = 2


def head(job):
    return T.Compose([T.Resize(job.stored), T.CenterCrop(job.stored)])


def rest(job):
    augment = [T.RandomResizedCrop(job.size), T.RandomHorizontalFlip()] * job.augmented
    return T.Compose([*augment, T.ToTensor(), T.Normalize(MEAN, STD)])


def whole(job):
    return T.Compose([head(job), rest(job)])


def extracted(archive):
    zipfile.ZipFile(archive).extractall("extracted")
    return "extracted"


def torch_loader(data, **options):
    return DataLoader(data, BATCH, True, num_workers=WORKERS, persistent_workers=True, **options)


def streamkit(job, exact=False, plain=False, quarter=False, fast=False):
    import streamkit as sk

    loader, dataset = sk.Loader, sk.ImageDataset

    def start(archive):
        sk.configure(home="home", memory=job.count * 3 * job.stored**2 // 4 if quarter else None)
        if fast:
            data = dataset(archive, whole(job), fast=True)
        elif exact:
            data = dataset(archive, whole(job))
        else:
            data = dataset(archive, rest(job), size=job.stored)
        return torch_loader(data) if plain else loader(data, BATCH, shuffle=True)

    return start


def image_folder(job):
    return lambda archive: torch_loader(ImageFolder(extracted(archive), whole(job)))


def ffcv(job, mode):
    from ffcv import fields, transforms
    from ffcv.fields import decoders
    from ffcv.loader import Loader, OrderOption
    from ffcv.writer import DatasetWriter

    def start(archive):
        columns = {"image": fields.RGBImageField(mode), "label": fields.IntField()}
        writer = DatasetWriter("data.beton", columns, num_workers=WORKERS)
        writer.from_indexed_dataset(ImageFolder(extracted(archive), head(job)))
        decode = [decoders.SimpleRGBImageDecoder()]
        if job.augmented:
            crop = decoders.RandomResizedCropRGBImageDecoder((job.size, job.size))
            decode = [crop, transforms.RandomHorizontalFlip()]
        normalise = transforms.NormalizeImage(255 * np.array(MEAN), 255 * np.array(STD), np.float32)
        pipelines = {
            "image": [*decode, normalise, transforms.ToTensor(), transforms.ToTorchImage()],
            "label": [decoders.IntDecoder(), transforms.ToTensor(), transforms.Squeeze()],
        }
        order = OrderOption.RANDOM
        return Loader(
            "data.beton", BATCH, WORKERS, True, order, pipelines=pipelines, drop_last=False
        )

    return start


def monai(job):
    from monai.data import CacheDataset, ThreadDataLoader, set_track_meta
    from monai.transforms import Lambda

    set_track_meta(False)
    transform = whole(job)

    def start(archive):
        files = [{"file": file} for file in ImageFolder(extracted(archive)).samples]
        load = Lambda(lambda item: _loaded(transform, item["file"]))
        data = CacheDataset(files, load, num_workers=WORKERS, copy_cache=False, progress=False)
        collate = torch.utils.data.default_collate
        return ThreadDataLoader(data, batch_size=BATCH, shuffle=True, collate_fn=collate)

    return start


def webdataset(job):
    import webdataset as wds

    def start(archive):
        source = zipfile.ZipFile(archive)
        with wds.ShardWriter("shard-%02d.tar", maxcount=job.count // 10, verbose=0) as sink:
            for name in source.namelist():  # the classes take turns in it, so shards are mixed
                sink.write({"__key__": name[7:-4], "jpg": source.read(name), "cls": int(name[5])})
        data = wds.WebDataset("shard-{00..09}.tar", shardshuffle=10).shuffle(1000).decode("pil")
        data = data.to_tuple("jpg", "cls").map_tuple(whole(job), int).batched(BATCH)
        return wds.WebLoader(data, batch_size=None, num_workers=WORKERS, persistent_workers=True)

    return start


def _loaded(transform, file):
    return {"image": transform(Image.open(file[0]).convert("RGB")), "label": file[1]}


def litdata(job):
    import litdata as ld

    finish = rest(job)

    class Data(ld.StreamingDataset):
        def __getitem__(self, index):
            sample = super().__getitem__(index)
            return finish(sample["image"]), sample["label"]

    def start(archive):
        files = ImageFolder(extracted(archive)).samples
        convert = functools.partial(_loaded, head(job))
        options = {"chunk_bytes": "64MB", "num_workers": WORKERS, "start_method": "fork"}
        ld.optimize(convert, files, "chunks", **options)
        data = Data("chunks", shuffle=True)
        return ld.StreamingDataLoader(data, batch_size=BATCH, num_workers=WORKERS)

    return start


def hugging_face(job):
    os.environ.update(HF_HOME=os.path.abspath("hf"), HF_HUB_OFFLINE="1")
    import datasets

    transform = whole(job)

    def apply(rows):
        return {"image": [transform(i.convert("RGB")) for i in rows["image"]], "y": rows["label"]}

    def start(archive):
        data = datasets.load_dataset("imagefolder", data_dir=extracted(archive), split="train")
        return torch_loader(data.with_transform(apply))

    return start


def dali(job):
    from nvidia.dali import fn, pipeline_def, types

    @pipeline_def(batch_size=BATCH, num_threads=WORKERS, device_id=None)
    def pipeline(folder):
        files, labels = fn.readers.file(file_root=folder, shuffle_after_epoch=True)
        images = fn.resize(fn.decoders.image(files, device="cpu"), resize_shorter=job.size)
        mean, std = ([255 * value for value in values] for values in (MEAN, STD))
        crop = job.size, job.size
        return fn.crop_mirror_normalize(
            images, crop=crop, mean=mean, std=std, dtype=types.FLOAT
        ), labels

    class Batches:
        def __init__(self, archive):
            self.pipeline = pipeline(extracted(archive))

        def __iter__(self):
            for _ in range(-(-job.count // BATCH)):
                yield [torch.from_numpy(part.as_array()) for part in self.pipeline.run()]

    return Batches


class Limit:
    """Two threads that each run `work` on half of the positions, and deliver nothing."""

    def __init__(self, count, work):
        self.count, self.work = count, work

    def __iter__(self):
        with ThreadPoolExecutor(WORKERS) as pool:
            list(pool.map(self.work, np.array_split(np.random.permutation(self.count), WORKERS)))
        return iter(())


def bare_decoding(job):
    def start(archive):
        source = zipfile.ZipFile(archive)
        files = [source.read(name) for name in source.namelist()]
        return Limit(
            job.count, lambda rows: all(Image.open(io.BytesIO(files[i])).load() for i in rows)
        )

    return start


def bare_gather(job):
    def start(archive):
        pixels = np.ones((job.count, 3 * job.size**2), np.uint8)
        step = max(1, 200_000 // pixels.shape[1])

        def work(rows):
            batch = np.empty((BATCH, pixels.shape[1]), np.float32)
            for at in range(0, len(rows) - step + 1, step):
                batch[at % BATCH : at % BATCH + step] = pixels[rows[at : at + step]]

        return Limit(job.count, work)

    return start


OURS = {
    "streamkit, size=": streamkit,
    "streamkit, exact": functools.partial(streamkit, exact=True),
    "streamkit in a DataLoader": functools.partial(streamkit, exact=True, plain=True),
    "streamkit, quarter budget": functools.partial(streamkit, quarter=True),
    "streamkit, fast=True": functools.partial(streamkit, fast=True),
}
PEERS = {
    "ImageFolder": image_folder,
    "FFCV raw": functools.partial(ffcv, mode="raw"),
    "FFCV JPEG": functools.partial(ffcv, mode="jpg"),
    "MONAI": monai,
    "WebDataset": webdataset,
    "litData": litdata,
    "Hugging Face": hugging_face,
    "DALI": dali,
}
LIMITS = {"bare decoding": bare_decoding, "bare gather": bare_gather}

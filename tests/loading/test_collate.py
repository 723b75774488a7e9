import functools

import numpy as np
import pytest
import torch
from torchvision import tv_tensors

import streamkit as sk
from streamkit.decode.roles import SampleRate


def test_tuples_and_bare_arrays():
    waves, labels, lengths = sk.pad_collate([(np.ones((2, 3)), 7), (np.ones((1, 3)), 8)])
    assert waves.sum(2).tolist() == [[3, 3], [3, 0]]
    assert (labels.tolist(), lengths.tolist()) == ([7, 8], [2, 1])
    padded, lengths = sk.pad_collate([torch.tensor([1]), torch.tensor([2.5, 3])], value=-1)
    assert (padded.tolist(), lengths.tolist()) == ([[1, -1], [2.5, 3]], [1, 2])


def test_audio_is_padded_in_time_and_text_stays_text():
    clips = [
        {"x": torch.ones(2, n), "x_rate": SampleRate(8), "text": "a" * n, "ids": [0] * n}
        for n in (3, 5)
    ]
    batch = sk.pad_collate(clips)
    assert batch["x"].shape == (2, 2, 5) and batch["x_lengths"].tolist() == [3, 5]
    assert batch["text"] == ["aaa", "aaaaa"] and batch["ids"] == [[0] * 3, [0] * 5]
    with pytest.raises(ValueError, match="mixes audio rates"):
        sk.pad_collate([clips[0], clips[1] | {"x_rate": SampleRate(16)}])


def test_images_and_masks_keep_their_sizes():
    pairs = [
        {"image": tv_tensors.Image(torch.ones(3, *s)), "mask": tv_tensors.Mask(torch.ones(s))}
        for s in ((2, 3), (3, 1))
    ]
    batch = functools.partial(sk.pad_collate, value={"mask": 255})(pairs)
    assert batch["mask_lengths"].tolist() == [[2, 3], [3, 1]]
    assert batch["mask"][1, 0].tolist() == [1, 255, 255] and batch["image"].sum() == 27


def test_a_value_that_the_type_cannot_hold_widens_it():
    masks = [torch.ones(n, dtype=torch.uint8) for n in (1, 2)]
    assert sk.pad_collate(masks, value=-100)[0].tolist() == [[1, -100], [1, 1]]


def test_another_axis_is_never_guessed():
    spectra = [{"mel": torch.ones(4, n)} for n in (2, 3)]
    with pytest.raises(ValueError, match=r"\(4, 2\) and \(4, 3\).*axis="):
        sk.pad_collate(spectra)
    assert sk.pad_collate(spectra, axis={"mel": -1})["mel_lengths"].tolist() == [2, 3]


def test_a_rate_of_the_users_own_does_not_make_a_field_audio():
    videos = [{"frames": torch.ones(n, 4), "frames_rate": 20 + n} for n in (3, 5)]
    batch = sk.pad_collate(videos)
    assert batch["frames"].shape == (2, 5, 4)
    assert batch["frames_rate"].tolist() == [23, 25]


def test_padded_fields_stay_on_their_device():
    samples = [{"x": torch.zeros(length, device="meta")} for length in (2, 3)]
    assert sk.pad_collate(samples)["x"].is_meta

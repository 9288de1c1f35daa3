"""Validate bundle metadata with the real Kaggle client, whose requests are mocked. Needs: pip install kaggle six"""

import os
import socket
from pathlib import Path
from unittest import mock

from common import REPOSITORY_ROOT, create_temporary_directory
from requests import HTTPError

import kagglekit as kk

USER_NAME = "someone"
COMPETITIONS = ("birdclef-2026", "freesound-audio-tagging-2019", "x", "a-long-name" * 8)
MODEL_DIRECTORY = REPOSITORY_ROOT / "tests" / "format1" / "model"


def create_mocked_api(config_directory):
    """Import the Kaggle client, and replace its requests with mocks."""
    os.environ["KAGGLE_CONFIG_DIR"] = config_directory
    with mock.patch.object(socket, "getaddrinfo", side_effect=OSError("no network")):
        from kaggle import api

    api.config_values[api.CONFIG_NAME_USER] = USER_NAME
    api.build_kaggle_client = mock.MagicMock()
    api.upload_files = mock.Mock()
    api.dataset_status = mock.Mock(side_effect=HTTPError)
    return api


def check_bundle(api, competition, output_directory):
    dataset_directory, kernel_directory = kk.bundle(
        MODEL_DIRECTORY, out=output_directory, user=USER_NAME, competition=competition, time_limit=3600
    )
    api.dataset_create_new(str(dataset_directory))
    api.kernels_push(str(kernel_directory))

    client = api.build_kaggle_client().__enter__()
    dataset_request = client.datasets.dataset_api_client.create_dataset.call_args.args[0]
    kernel_request = client.kernels.kernels_api_client.save_kernel.call_args.args[0]
    assert dataset_request.is_private
    assert not kernel_request.enable_internet
    assert kernel_request.dataset_data_sources == [f"{USER_NAME}/{dataset_request.slug}"]
    print("RESULT passes:", dataset_request.slug, kernel_request.slug)


def main():
    with (
        create_temporary_directory() as directory,
        mock.patch.object(socket, "socket", side_effect=OSError("no network")),
    ):
        api = create_mocked_api(directory)
        for competition in COMPETITIONS:
            check_bundle(api, competition, Path(directory, competition))
        api.kernels_push(str(REPOSITORY_ROOT))
        print("RESULT passes: the top-level kernel-metadata.json")


if __name__ == "__main__":
    main()

"""`masklike label-studio` with the `fast` preset, against a real Label Studio on loopback."""

import os
import secrets
import socket
import subprocess
import sys
import time
from contextlib import contextmanager, suppress
from pathlib import Path

import httpx2
import pytest
from label_studio_samples import CONTROLS, LABEL, draw_result, encode_png, make_config, make_result
from scenes import EXAMPLE_COINS, compute_iou, make_scene

pytestmark = pytest.mark.label_studio

LEGACY_TOKEN = secrets.token_hex(20)
SERVER_ENVIRONMENT = {
    "COLLECT_ANALYTICS": "0",
    "LATEST_VERSION_CHECK": "0",
    "SENTRY_DSN": "",
    "FRONTEND_SENTRY_DSN": "",
    "FEATURE_FLAGS_OFFLINE": "1",
    # Label Studio needs both to accept a backend on loopback, for which it also registers a webhook.
    "ML_BLOCK_LOCAL_IP": "0",
    "SSRF_PROTECTION_ENABLED": "0",
    "LOCAL_FILES_SERVING_ENABLED": "1",
    "USERNAME": "test@example.com",
    "PASSWORD": secrets.token_hex(20),
    "USER_TOKEN": LEGACY_TOKEN,
}
SCENES = [
    make_scene((300, 320), 2, 70, 1, coins=EXAMPLE_COINS),
    *(make_scene((280, 340), 2, 70, seed) for seed in (2, 3)),
]


@contextmanager
def run_process(command, **options):
    with subprocess.Popen(command, stdin=subprocess.DEVNULL, text=True, **options) as process:
        try:
            yield process
        finally:
            process.terminate()


@pytest.fixture(scope="module")
def server_directory(tmp_path_factory):
    return tmp_path_factory.mktemp("label-studio")


@pytest.fixture(scope="module")
def api(server_directory):
    """Start Label Studio and return a client for it."""
    with socket.create_server(("127.0.0.1", 0)) as listener:
        port = listener.getsockname()[1]
    variables = SERVER_ENVIRONMENT | {
        "BASE_DATA_DIR": str(server_directory),
        "LOCAL_FILES_DOCUMENT_ROOT": str(server_directory),
    }
    environment = {f"LABEL_STUDIO_{name}": value for name, value in variables.items()}
    environment |= {"HOME": str(server_directory), "PATH": os.environ["PATH"]}
    command = [os.environ["LABEL_STUDIO_PYTHON"], Path(__file__).with_name("start_label_studio.py"), "start"]
    command += ["--no-browser", "--enable-legacy-api-token", "--internal-host=127.0.0.1", f"--port={port}"]
    log_path = server_directory / "server.log"
    with (
        log_path.open("w") as log,
        run_process(command, env=environment, cwd=server_directory, stdout=log, stderr=log) as process,
        httpx2.Client(
            base_url=f"http://127.0.0.1:{port}",
            headers={"Authorization": f"Token {LEGACY_TOKEN}"},
            event_hooks={"response": [check_response]},
            timeout=600,
            trust_env=False,
        ) as client,
    ):
        deadline = time.monotonic() + 900
        while True:
            with suppress(httpx2.ConnectError):
                client.get("/health/")
                break
            assert process.poll() is None and time.monotonic() < deadline, log_path.read_text()
            time.sleep(1)
        yield client
    assert "REFUSED ADDRESS" not in log_path.read_text()


def check_response(response):
    assert response.is_success, f"{response.status_code} {response.read()[:2000]}"


@pytest.fixture(scope="module")
def backend_urls(api, server_directory):
    """Start one backend for each kind of token."""

    @contextmanager
    def run_backend(token):
        command = [sys.executable, "-m", "masklike", "label-studio", str(api.base_url), "--port=0"]
        environment = os.environ | {"LABEL_STUDIO_API_KEY": token}
        with run_process([*command, "--preset=fast"], env=environment, stdout=subprocess.PIPE) as process:
            url = process.stdout.readline().strip()
            httpx2.get(f"{url}/health", timeout=60, trust_env=False).raise_for_status()
            yield url
        assert process.returncode == 0

    with (
        run_backend(LEGACY_TOKEN) as legacy_url,
        run_backend(api.post("/api/token/").json()["token"]) as personal_url,
    ):
        yield {"legacy": legacy_url, "personal": personal_url}


def create_project(api, backend_url, controls, **fields):
    """Return the id of a new project with a connected backend."""
    fields |= {"title": "coins", "label_config": make_config(controls)}
    project_id = api.post("/api/projects/", json=fields).json()["id"]
    backend = api.post("/api/ml/", json={"project": project_id, "url": backend_url, "title": "masklike"})
    assert backend.json()["readable_state"] == "Connected"
    return project_id


def upload_scenes(api, project_id):
    for index, (pixels, _) in enumerate(SCENES):
        api.post(f"/api/projects/{project_id}/import", files={"file": (f"{index}.png", encode_png(pixels))})
    return [task["id"] for task in list_tasks(api, project_id)]


def list_tasks(api, project_id):
    return api.get("/api/tasks/", params={"project": project_id, "fields": "all"}).json()["tasks"]


def submit_annotation(api, task_id, result):
    return api.post(f"/api/tasks/{task_id}/annotations/", json={"result": result}).json()["id"]


def retrieve_predictions(api, project_id):
    """Run the Data Manager's action on all tasks, and return each task's predictions, oldest first."""
    api.post(
        "/api/dm/actions/",
        params={"id": "retrieve_tasks_predictions", "project": project_id},
        json={"selectedItems": {"all": True, "excluded": []}},
    )
    tasks = list_tasks(api, project_id)
    return [sorted(task["predictions"], key=lambda prediction: prediction["id"]) for task in tasks]


def measure_iou(prediction, labels, shape):
    expected = draw_result(make_result(labels, shape), labels.shape)
    return compute_iou(draw_result(prediction["result"], labels.shape), expected)


@pytest.mark.parametrize(
    ("shape", "token_kind"), [("brush", "legacy"), ("polygon", "personal"), ("rectangle", "personal")]
)
def test_one_annotation_pre_labels_the_other_tasks(api, backend_urls, shape, token_kind):
    project_id = create_project(api, backend_urls[token_kind], CONTROLS[shape])
    task_ids = upload_scenes(api, project_id)
    assert retrieve_predictions(api, project_id) == [[], [], []]
    submit_annotation(api, task_ids[0], make_result(SCENES[0][1], shape))
    annotated, *others = retrieve_predictions(api, project_id)
    assert annotated == []
    for (prediction,), (_, labels) in zip(others, SCENES[1:], strict=True):
        assert [entry["value"][f"{shape}labels"] for entry in prediction["result"]] == [["coin"]] * 2
        assert measure_iou(prediction, labels, shape) > 0.8
    assert list(map(len, retrieve_predictions(api, project_id))) == [0, 1, 1]


def test_updated_and_deleted_annotations_change_the_predictions(api, backend_urls):
    project_id = create_project(api, backend_urls["personal"], CONTROLS["polygon"])
    task_ids = upload_scenes(api, project_id)

    def get_latest_labels():
        result = retrieve_predictions(api, project_id)[2][-1]["result"]
        return {entry["value"]["polygonlabels"][0] for entry in result}

    first_id = submit_annotation(api, task_ids[0], make_result(SCENES[0][1], "polygon"))
    submit_annotation(api, task_ids[1], make_result(SCENES[1][1], "polygon", "unused"))
    api.post(f"/api/tasks/{task_ids[1]}/annotations/", json={"result": [], "was_cancelled": True})
    retrieve_predictions(api, project_id)
    api.patch(
        f"/api/annotations/{first_id}/", json={"result": make_result(SCENES[0][1], "polygon", "unused")}
    )
    assert get_latest_labels() == {"unused"}
    api.delete(f"/api/annotations/{first_id}/")
    assert list(map(len, retrieve_predictions(api, project_id))) == [1, 0, 3]


def test_next_task_of_a_local_storage_arrives_pre_labeled(api, backend_urls, server_directory):
    controls = f'<Polygon name="tool" toName="photo"/><Labels name="kind" toName="photo">{LABEL}</Labels>'
    project_id = create_project(api, backend_urls["personal"], controls)
    directory = server_directory / "my photos"
    directory.mkdir()
    for index, (pixels, _) in enumerate(SCENES):
        (directory / f"münze {index}.png").write_bytes(encode_png(pixels))
    storage = {"project": project_id, "path": str(directory), "use_blob_urls": True}
    api.post(
        f"/api/storages/localfiles/{api.post('/api/storages/localfiles/', json=storage).json()['id']}/sync"
    )
    result = []
    for entry in make_result(SCENES[0][1], "polygon"):
        labels = {**entry["value"], "labels": entry["value"].pop("polygonlabels")}
        result += [
            entry | {"type": "polygon"},
            entry | {"type": "labels", "from_name": "kind", "value": labels},
        ]
    submit_annotation(api, list_tasks(api, project_id)[0]["id"], result)
    (prediction,) = api.get(f"/api/projects/{project_id}/next/").json()["predictions"]
    assert [entry["type"] for entry in prediction["result"]] == ["polygon", "labels"] * 2
    assert measure_iou(prediction, SCENES[1][1], "polygon") > 0.8


def test_automatic_predictions_and_training_do_not_recurse(api, backend_urls):
    project_id = create_project(
        api, backend_urls["legacy"], CONTROLS["brush"], evaluate_predictions_automatically=True
    )
    submit_annotation(api, upload_scenes(api, project_id)[0], make_result(SCENES[0][1], "brush"))
    (backend,) = api.get("/api/ml/", params={"project": project_id}).json()
    api.post(f"/api/ml/{backend['id']}/train")
    assert api.get(f"/api/ml/{backend['id']}").json()["error_message"] is None
    list_tasks(api, project_id)
    assert [len(task["predictions"]) for task in list_tasks(api, project_id)] == [0, 1, 1]

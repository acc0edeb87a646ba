"""Compose, the Dockerfile and Kubernetes, as far as they can be checked with no container engine."""

import re
import sys
import tomllib
from pathlib import Path

import kubernetes_validate
import pytest
import yaml

from onnstream.model.errors import ConfigError
from onnstream.service.config import load_config
from tests.support.shipping import DOCKER, ROOT, compose_services, mounts, output_of, program

KUBERNETES_VERSION = "1.30"
DOCKERFILE = (DOCKER / "Dockerfile").read_text()


def kustomized(name):
    return list(yaml.safe_load_all(output_of(program("kubectl"), "kustomize", DOCKER / "kubernetes" / name)))


def containers(resources):
    pods = [resource["spec"]["template"]["spec"] for resource in resources if resource["kind"] == "Deployment"]
    return {container["name"]: container for pod in pods for container in pod["containers"]}


def example_secrets():
    return list(yaml.safe_load_all((DOCKER / "kubernetes/secrets.example.yaml").read_text()))


def test_dockerfile_passes_hadolint_and_copies_only_what_its_context_holds():
    output_of(Path(sys.executable).with_name("hadolint"), "docker/Dockerfile")
    copies = re.findall(r"^COPY (?!--)(.*) \S+$", DOCKERFILE, re.MULTILINE)
    context = re.findall(r"^!(.*)", (DOCKER / "Dockerfile.dockerignore").read_text(), re.MULTILINE)
    assert set(" ".join(copies).split()) == set(context)
    assert all((ROOT / name).exists() for name in context)


def test_compose_mounts_files_that_exist_and_opens_health_checked_ports_on_loopback_only():
    for service in compose_services().values():
        assert all(source.exists() for source in mounts(service).values())
        for port in service.get("ports", []):
            assert port["host_ip"] == "127.0.0.1"
            assert service["healthcheck"]["test"]


def test_compose_gpu_option_changes_the_learner_alone():
    plain, with_gpu = compose_services(), compose_services("docker/compose.gpu.yaml")
    assert [name for name in plain if plain[name] != with_gpu[name]] == ["learner"]
    assert with_gpu["learner"]["build"]["args"] == {"VARIANT": "cuda"}


def test_ones_own_configuration_reaches_learner_and_server_but_never_the_simulated_traffic(tmp_path):
    own = tmp_path / "own.toml"
    services = compose_services(CONFIG_FILE=str(own))
    assert {name for name, service in services.items() if own in mounts(service).values()} == {"learner", "server"}


def test_compose_gives_the_tokens_to_learner_and_server_and_one_to_prometheus(tmp_path):
    services = compose_services(ONNSTREAM_SERVE__TOKENS='["t"]', TOKEN_FILE=str(tmp_path / "token"))
    assert [services[name]["environment"]["ONNSTREAM_SERVE__TOKENS"] for name in ("learner", "server")] == ['["t"]'] * 2
    for job in yaml.safe_load((DOCKER / "prometheus/prometheus.yml").read_text())["scrape_configs"]:
        assert mounts(services["prometheus"])[job["authorization"]["credentials_file"]] == tmp_path / "token"


def test_every_pod_has_the_tokens_and_is_probed_where_none_is_needed():
    for container in containers(kustomized("base")).values():
        assert {"secretRef": {"name": "onnstream-tokens"}} in container["envFrom"]
        probed = {probe["httpGet"]["path"] for key, probe in container.items() if key.endswith("Probe")}
        assert probed and probed <= {"/healthz", "/readyz"}


def test_the_scrape_jobs_select_each_kind_of_pod():
    jobs = yaml.safe_load((DOCKER / "prometheus/kubernetes.yml").read_text())["scrape_configs"]
    selectors = [job["kubernetes_sd_configs"][0]["selectors"][0]["label"] for job in jobs]
    pods = [each["spec"]["template"]["metadata"] for each in kustomized("base") if each["kind"] == "Deployment"]
    assert [dict(pair.split("=") for pair in each.split(",")) for each in selectors] == [pod["labels"] for pod in pods]


@pytest.mark.parametrize(("variant", "gpus"), [("base", None), ("gpu", 1), ("ranks", 8)])
def test_kubernetes_manifests_fit_their_schemas_and_name_only_the_example_secrets(variant, gpus):
    resources = kustomized(variant)
    for resource in resources + example_secrets():
        kubernetes_validate.validate(resource, KUBERNETES_VERSION, strict=True)
    named = {source["secretRef"]["name"] for each in containers(resources).values() for source in each["envFrom"]}
    assert named == {secret["metadata"]["name"] for secret in example_secrets()}
    assert containers(resources)["learner"]["resources"]["limits"].get("nvidia.com/gpu") == gpus


def test_kubernetes_configuration_listens_on_the_pods_ports():
    config, pods = load_config(DOCKER / "kubernetes/base/onnstream.toml"), containers(kustomized("base"))
    assert config.learn.metrics_port == pods["learner"]["ports"][0]["containerPort"]
    assert config.serve.port == pods["server"]["ports"][0]["containerPort"]
    assert config.learn.metrics_host == config.serve.host == "0.0.0.0"


def test_example_token_is_refused_until_it_is_filled_in(monkeypatch):
    for secret in example_secrets():
        for variable, value in secret["stringData"].items():
            monkeypatch.setenv(variable, value)
    with pytest.raises(ConfigError, match="token"):
        load_config(DOCKER / "kubernetes/base/onnstream.toml")


def stages():
    """Each stage of the Dockerfile by name, with the instructions of the stage that it starts from."""
    found = {}
    for parent, name, body in re.findall(r"^FROM (\S+) AS (\S+)\n(.*?)(?=^FROM)", DOCKERFILE, re.M | re.S):
        found[name] = found.get(parent, "") + body
    return found


def test_both_images_have_openmp_and_the_cuda_one_finds_the_driver_where_gke_mounts_it():
    assert "libgomp1" in stages()["base-cpu"] and "libgomp1" in stages()["base-cuda"]
    (path,) = re.findall(r"LD_LIBRARY_PATH=(\S+)", stages()["base-cuda"])
    assert "/usr/local/nvidia/lib64" in path.split(":")
    assert all(folder.startswith("/") for folder in path.split(":"))  # an empty entry means the current folder


def test_the_image_has_every_extra_that_a_deployment_can_need():
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    needed = [each for extra, each in project["optional-dependencies"].items() if extra not in ("demo", "dev")]
    (extras,) = re.findall(r"requirements.py /src/pyproject.toml (.*) >", DOCKERFILE)
    listed = output_of(sys.executable, "docker/requirements.py", "pyproject.toml", *extras.split())
    assert set(listed.splitlines()) == set(project["dependencies"]).union(*needed)
    assert "onnstream" not in listed  # pip would look for it on the index

"""The manifests that `init` writes, on a real kube-apiserver. It has no nodes, so nothing runs."""

import re
import secrets
import shlex
import shutil
import subprocess
from contextlib import ExitStack
from importlib.metadata import version
from pathlib import Path

import pytest
import yaml
from cryptography.hazmat.primitives import serialization
from cryptography.hazmat.primitives.asymmetric import rsa
from tests.conftest import require
from tests.platform.live import until
from tests.server import free_port

from firstlight.orchestration.pipelines import compile_pipeline

DEPLOY = Path(__file__).parents[2] / "docs" / "deploy.md"


@pytest.fixture
def manifests(home):
    require(shutil.which("kustomize"), "kustomize is not installed: .ci/run installs it")
    return subprocess.check_output(["kustomize", "build", home.path / "kubernetes" / "base"], text=True)


@pytest.fixture
def kubectl(tmp_path):
    require(all(map(shutil.which, ["etcd", "kube-apiserver", "kubectl"])), "no kube-apiserver: .ci/run installs one")
    store, peer = (f"http://127.0.0.1:{free_port()}" for _ in range(2))
    port, token, key = free_port(), secrets.token_hex(), tmp_path / "key.pem"
    pem = serialization.Encoding.PEM, serialization.PrivateFormat.TraditionalOpenSSL, serialization.NoEncryption()
    key.write_bytes(rsa.generate_private_key(65_537, 2_048).private_bytes(*pem))
    (tmp_path / "tokens").write_text(f"{token},admin,1,system:masters\n")
    (tmp_path / "config").touch()
    servers = [
        f"etcd --listen-client-urls={store} --advertise-client-urls={store} --listen-peer-urls={peer}",
        f"""kube-apiserver --etcd-servers={store} --secure-port={port} --bind-address=127.0.0.1
            --advertise-address=127.0.0.1 --endpoint-reconciler-type=none --cert-dir=. --token-auth-file=tokens
            --authorization-mode=RBAC --service-cluster-ip-range=10.0.0.0/24 --service-account-issuer=https://test
            --service-account-key-file=key.pem --service-account-signing-key-file=key.pem""",
    ]
    client = f"""kubectl --kubeconfig=config --cache-dir=cache --server=https://127.0.0.1:{port} --token={token}
        --certificate-authority=apiserver.crt --warnings-as-errors"""

    def call(arguments, text=""):
        command = f"{client} {arguments}".split()
        return subprocess.run(command, input=text, cwd=tmp_path, capture_output=True, text=True, timeout=300)

    with ExitStack() as stack:
        log = stack.enter_context((tmp_path / "servers.log").open("w"))
        running = [stack.enter_context(subprocess.Popen(each.split(), cwd=tmp_path, stderr=log)) for each in servers]
        for process in running:
            stack.callback(process.kill)
        until(lambda: any(each.poll() is not None for each in running) or call("get --raw /readyz").stdout == "ok")
        yield call


@pytest.mark.slow
def test_the_manifests_pass_a_server_side_dry_run_and_a_privileged_pod_would_not(manifests, kubectl):
    objects = list(yaml.safe_load_all(manifests))
    namespace = next(each for each in objects if each["kind"] == "Namespace")
    assert kubectl("apply -f -", yaml.dump(namespace)).returncode == 0
    applied = kubectl("apply --dry-run=server --validate=strict -f -", manifests)
    assert (applied.returncode, applied.stdout.count("(server dry run)")) == (0, len(objects)), applied.stderr

    lax = manifests.replace("allowPrivilegeEscalation: false", "allowPrivilegeEscalation: true")
    refused = kubectl("apply --dry-run=server -f -", lax)
    assert refused.returncode and "would violate PodSecurity" in refused.stderr


def test_every_reference_names_something_that_the_manifests_or_the_docs_create(home, manifests, tmp_path):
    objects = list(yaml.safe_load_all(manifests))
    assert "Secret" not in {each["kind"] for each in objects}, "a shipped Secret is a default password"
    made = {(each["kind"], each["metadata"]["name"]): set(each.get("data", ())) for each in objects}
    for command in re.findall(r"create secret generic (.*)", DEPLOY.read_text().replace("\\\n", " ")):
        made["Secret", shlex.split(command)[0]] = set(re.findall(r"--from-literal=([\w-]+)=", command))

    values = yaml.safe_load((home.path / "kubernetes" / "airflow" / "values.yaml").read_text())
    pipeline = list(yaml.safe_load_all(compile_pipeline(home, "hourly", tmp_path / "hourly.yaml").read_text()))
    for source in (objects, pipeline, [values, yaml.safe_load(values["extraEnvFrom"])]):
        found = set(references(source))
        assert {kind for kind, _, _ in found} == {"Secret", "ConfigMap", "PersistentVolumeClaim"}
        for kind, name, key in found:
            assert key is None or key in made[kind, name], f"{kind} {name} has no {key}"
            assert (kind, name) in made
    assert ("ServiceAccount", "firstlight-pipeline") in made


def test_whatever_mounts_the_home_is_on_its_node_and_images_are_this_releases(manifests):
    pods = [each["spec"]["template"]["spec"] for each in yaml.safe_load_all(manifests) if each["kind"] == "Deployment"]
    at_home = [pod for pod in pods if ("PersistentVolumeClaim", "firstlight-home", None) in references(pod)]
    assert [pod["nodeSelector"] for pod in at_home] == [{"firstlight/home": "true"}]
    assert {each["image"].rpartition(":")[2] for pod in pods for each in pod["containers"]} == {version("firstlight")}


# The keys that Airflow's chart reads from the Secrets that it is given.
CHART_KEYS = {
    "metadataSecretName": "connection",
    "fernetKeySecretName": "fernet-key",
    "apiSecretKeySecretName": "api-secret-key",
    "jwtSecretName": "jwt-secret",
}


def references(node):
    """Each (kind, name, key) in manifests, in Kubeflow's platform spec, or in the chart's values."""
    if isinstance(node, list):
        for child in node:
            yield from references(child)
    elif isinstance(node, dict):
        for field, value in node.items():
            kind = "Secret" if "secret" in field.lower() else "ConfigMap"
            if field in ("secretKeyRef", "secretRef", "configMapKeyRef", "configMapRef", "configMap"):
                yield kind, value["name"], value.get("key")
            elif field in ("secretName", "configMapName"):
                for entry in node.get("keyToEnv", [node]):
                    yield kind, value, entry.get("secretKey") or entry.get("configMapKey")
            elif field in CHART_KEYS:
                yield "Secret", value, CHART_KEYS[field]
            elif field == "claimName":
                yield "PersistentVolumeClaim", value, None
            elif field == "pvcMount":
                yield from (("PersistentVolumeClaim", mount["constant"], None) for mount in value)
            else:
                yield from references(value)

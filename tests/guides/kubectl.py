"""A mock kubectl for the Kubernetes guide, which runs one pod as a local process.

It reads the real manifest, so the names, variables, mounts, command and ports must be consistent.
The pod starts when its port is forwarded. No cluster is contacted.
"""

import json
import os
import shutil
import sys
from pathlib import Path

import yaml

CLUSTER = Path("cluster").absolute()


def get_manifest_spec(kind, name):
    documents = yaml.safe_load_all((CLUSTER / "manifest.yaml").read_text())
    (found,) = (d for d in documents if (d["kind"], d["metadata"]["name"]) == (kind, name))
    return found["spec"]


def run_in_pod(pod, command):
    """Each command gets an empty PAYONCE_DIR, as if it ran in another replica."""
    (container,) = pod["containers"]
    env = {**os.environ, "PAYONCE_DIR": str(CLUSTER / f"replica-{os.getpid()}")}
    for source in container["envFrom"]:
        env |= json.loads((CLUSTER / f"{source['secretRef']['name']}.secret").read_text())
    env |= {variable["name"]: variable["value"] for variable in container["env"]}
    volumes = {volume["name"]: volume for volume in pod["volumes"]}
    for mount in container["volumeMounts"]:
        config_map = volumes[mount["name"]].get("configMap")
        if config_map:
            directory = CLUSTER / config_map["name"]
            command = [word.replace(f"{mount['mountPath']}/", f"{directory}/") for word in command]
    os.execvpe(command[0], command, env)


def forward_port(name, ports):
    local_port, service_port = ports.split(":")
    service = get_manifest_spec("Service", name)
    template = get_manifest_spec("Deployment", name)["template"]
    assert service["selector"] == template["metadata"]["labels"]
    (container,) = template["spec"]["containers"]
    (target,) = (p["targetPort"] for p in service["ports"] if p["port"] == int(service_port))
    (port,) = (p["containerPort"] for p in container["ports"] if p["name"] == target)
    command = list(container["command"])
    command[command.index(str(port))] = local_port
    assert command[0] == "litellm"
    # A pod's log does not reach the terminal.
    os.dup2(sys.stderr.fileno(), sys.stdout.fileno())
    proxy = [sys.executable, "-m", "litellm.proxy.proxy_cli", "--host", "127.0.0.1"]
    run_in_pod(template["spec"], proxy + command[1:])


def main(arguments):
    CLUSTER.mkdir(exist_ok=True)
    match arguments:
        case ["create", "secret", "generic", name, option]:
            lines = Path(option.removeprefix("--from-env-file=")).read_text().splitlines()
            variables = dict(line.split("=", 1) for line in lines)
            (CLUSTER / f"{name}.secret").write_text(json.dumps(variables))
        case ["create", "configmap", name, option]:
            (CLUSTER / name).mkdir()
            shutil.copy(option.removeprefix("--from-file="), CLUSTER / name)
        case ["apply", "-f", manifest]:
            shutil.copy(manifest, CLUSTER / "manifest.yaml")
        case ["rollout", "status", deployment]:
            get_manifest_spec("Deployment", deployment.removeprefix("deploy/"))
        case ["exec", deployment, "--", *command]:
            template = get_manifest_spec("Deployment", deployment.removeprefix("deploy/"))[
                "template"
            ]
            run_in_pod(template["spec"], command)
        case ["port-forward", service, ports]:
            forward_port(service.removeprefix("service/"), ports)
        case _:
            sys.exit(f"unsupported kubectl arguments: {arguments}")


if __name__ == "__main__":
    main(sys.argv[1:])

#!/usr/bin/env bash
# Checks the chart under the real KubeRay operator, in a kind cluster that it creates and deletes.
# docs/images.md says what it needs.
set -euo pipefail
cd "$(dirname "$0")/../.."

OPERATOR_CHART=${OPERATOR_CHART:-kuberay/kuberay-operator}
OPERATOR_VERSION=${OPERATOR_VERSION:-1.7.0}
CLUSTER=fma-check-$$
NAMESPACE=fma-system
IMAGE=fma-ray:check-cpu
TIMEOUT_S=900

step() { printf '\n== %s\n' "$*"; }
fail() { echo "$*" >&2; exit 1; }
k() { kubectl --namespace "$NAMESPACE" "$@"; }
upgrade() { helm upgrade fma charts/fma-ray --namespace "$NAMESPACE" --reset-then-reuse-values "$@"; }

# wait_until COMMAND...
wait_until() {
    local deadline=$((SECONDS + TIMEOUT_S))
    until "$@"; do
        ((SECONDS < deadline)) || fail "Still false after $TIMEOUT_S s: $*"
        sleep 2
    done
}

active_cluster() { k get rayservice fma -o 'jsonpath={.status.activeServiceStatus.rayClusterName}'; }
has_ready_workers() {
    [ "$(k get raycluster "$(active_cluster)" -o 'jsonpath={.status.readyWorkerReplicas}')" = "$1" ]
}
is_empty() { local left; left=$(k get rayservices,rayclusters,pods -o name) && [ -z "$left" ]; }

traffic_log() { kubectl --namespace default logs traffic; }
answers() { traffic_log | grep -c '^ok' || true; }
has_more_answers_than() {
    if traffic_log | grep -v '^ok'; then fail "A request failed."; fi
    (($(answers) > $1))
}
# Waits for that many Ready workers, and then for three more answers. Any error so far is fatal.
expect_serving() {
    wait_until has_ready_workers "$1"
    wait_until has_more_answers_than $(($(answers) + 2))
}

clean_up() {
    local status=$?
    if ((status)); then
        step "The check failed"
        k get rayservices,rayclusters,pods,events -o wide || true
        k logs --selector ray.io/is-ray-node=yes --container ray --prefix --tail 50 || true
    fi
    kind delete cluster --name "$CLUSTER" || status=1
    rm -r "$directory"
    exit "$status"
}

for program in docker helm kind kubectl make; do
    command -v "$program" >/dev/null || fail "This check needs $program."
done
helm show chart "$OPERATOR_CHART" --version "$OPERATOR_VERSION" >/dev/null ||
    fail "Add KubeRay's Helm repository as 'kuberay', or set OPERATOR_CHART to its operator's chart."

step "Build the cpu image"
make images BUILDER=docker IMAGES=cpu REPOSITORY=fma-ray TAG=check

step "Create the cluster"
directory=$(mktemp -d)
export KUBECONFIG=$directory/kubeconfig
# Helm would prefer these variables, which may name another cluster, to the kubeconfig.
unset "${!HELM_KUBE@}"
trap clean_up EXIT
trap 'exit 130' INT TERM
kind create cluster --name "$CLUSTER" --config testkit/kind/cluster.yaml --wait 5m
kind load docker-image "$IMAGE" --name "$CLUSTER"
helm install kuberay-operator "$OPERATOR_CHART" --version "$OPERATOR_VERSION" \
    --namespace ray-system --create-namespace --wait

step "Install, at the restricted Pod Security level"
kubectl create namespace "$NAMESPACE"
kubectl label namespace "$NAMESPACE" pod-security.kubernetes.io/enforce=restricted
helm install fma charts/fma-ray --namespace "$NAMESPACE" --values testkit/kind/values.yaml
k wait rayservice/fma --for=condition=Ready --timeout="${TIMEOUT_S}s"
wait_until has_ready_workers 2

step "Start the traffic"
key=$(k get secret fma-keys -o 'go-template={{index .data "api-key" | base64decode}}')
kubectl --namespace default run traffic --image "$IMAGE" --restart Never \
    --overrides '{"spec": {"nodeName": "'"$CLUSTER"'-control-plane"}}' \
    --command -- python -c "$(cat testkit/kind/traffic.py)" \
    "http://fma-serve-svc.$NAMESPACE:8000" "$key" smol
kubectl --namespace default wait pod/traffic --for=condition=Ready --timeout=2m
expect_serving 2

step "Resize the group, which keeps the Ray cluster"
old=$(active_cluster)
for replicas in 1 2; do
    upgrade --set "workers.cpu.replicas=$replicas"
    expect_serving "$replicas"
done
[ "$(active_cluster)" = "$old" ] || fail "A resize replaced the Ray cluster."

step "Upgrade to a new Ray cluster"
upgrade --set-string head.annotations.upgraded=true
k wait "raycluster/$old" --for=delete --timeout="${TIMEOUT_S}s"
expect_serving 2

for node in "$CLUSTER-worker" "$CLUSTER-worker2"; do
    step "Drain $node"
    kubectl drain "$node" --ignore-daemonsets --delete-emptydir-data --timeout="${TIMEOUT_S}s"
    expect_serving 2
    kubectl uncordon "$node"
done

step "Roll back"
old=$(active_cluster)
helm rollback fma --namespace "$NAMESPACE"
k wait "raycluster/$old" --for=delete --timeout="${TIMEOUT_S}s"
expect_serving 2
count=$(answers)

step "Uninstall"
kubectl --namespace default delete pod traffic --now
helm uninstall fma --namespace "$NAMESPACE" --timeout "${TIMEOUT_S}s"
wait_until is_empty

step "The check passed: $count answers, and no error"

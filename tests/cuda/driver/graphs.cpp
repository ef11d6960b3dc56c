#include "graphs.h"

#include "call.h"
#include "mappings.h"
#include "streams.h"

struct CUgraphExec_st : CUgraph_st {};

using namespace cuda_double;

namespace {

const Node& node_of(CUgraphNode handle, CUgraphNodeType type) {
  const Node& node = *reinterpret_cast<const Node*>(handle);
  require(node.type == type);
  return node;
}

}  // namespace

CUresult cuGraphInstantiateWithFlags(CUgraphExec* executable, CUgraph graph, unsigned long long /*flags*/) {
  return call([&] {
    require(graph != nullptr);
    for (const Task& task : graph->tasks) require(task.node.address == 0 || find_mapping(task.node.address) != nullptr);
    *executable = new CUgraphExec_st{*graph};
  });
}

CUresult cuGraphLaunch(CUgraphExec executable, CUstream stream) {
  return call([&] {
    require(executable != nullptr);
    for (const Task& task : executable->tasks) submit(stream_of(stream), task);
  });
}

CUresult cuGraphDestroy(CUgraph graph) {
  return call([&] {
    require(graph != nullptr);
    delete graph;
  });
}

CUresult cuGraphExecDestroy(CUgraphExec executable) {
  return call([&] {
    require(executable != nullptr);
    delete executable;
  });
}

CUresult cuGraphGetNodes(CUgraph graph, CUgraphNode* nodes, std::size_t* count) {
  return call([&] {
    require(graph != nullptr && (nodes == nullptr || *count >= graph->tasks.size()));
    *count = graph->tasks.size();
    for (std::size_t index = 0; nodes != nullptr && index < *count; ++index) {
      nodes[index] = reinterpret_cast<CUgraphNode>(&graph->tasks[index].node);
    }
  });
}

CUresult cuGraphNodeGetType(CUgraphNode node, CUgraphNodeType* type) {
  return call([&] { *type = reinterpret_cast<const Node*>(node)->type; });
}

CUresult cuGraphKernelNodeGetParams(CUgraphNode node, CUDA_KERNEL_NODE_PARAMS* parameters) {
  return call([&] {
    const Node& found = node_of(node, CU_GRAPH_NODE_TYPE_KERNEL);
    parameters->func = found.kernel;
    parameters->kernelParams = found.parameters->data();
  });
}

/// It shows the device's end as the destination, whichever way the copy goes.
CUresult cuGraphMemcpyNodeGetParams(CUgraphNode node, CUDA_MEMCPY3D* parameters) {
  return call([&] {
    parameters->dstDevice = node_of(node, CU_GRAPH_NODE_TYPE_MEMCPY).address;
    parameters->dstMemoryType = CU_MEMORYTYPE_DEVICE;
  });
}

CUresult cuGraphMemsetNodeGetParams(CUgraphNode node, CUDA_MEMSET_NODE_PARAMS* parameters) {
  return call([&] { parameters->dst = node_of(node, CU_GRAPH_NODE_TYPE_MEMSET).address; });
}

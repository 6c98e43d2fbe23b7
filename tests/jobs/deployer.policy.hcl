# Runs jobs in the default namespace, and may look at nodes.
namespace "default" {
  policy = "write"
}

node {
  policy = "read"
}

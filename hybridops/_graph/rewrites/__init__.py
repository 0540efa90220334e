"""What changes in Dynamo's graph, before AOTAutograd traces it."""

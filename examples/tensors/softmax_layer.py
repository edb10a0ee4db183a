"""A softmax layer on whichever device there is."""

import softlane as torch
from softlane import nn

device = torch.device("cuda" if torch.cuda.is_available() else "cpu")
torch.manual_seed(42)

logits = torch.randn(4, 10).to(device)
probabilities = nn.Softmax(dim=1)(logits)

print("Input on", logits.device)
print("Output on", probabilities.device)
print(probabilities)
print("Row sums:", probabilities.sum(dim=1))

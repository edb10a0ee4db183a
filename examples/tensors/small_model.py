"""A model of two layers, on a batch of eight."""

import softlane as torch
from softlane import nn


class Classifier(nn.Module):
    """Gives the probabilities of five classes from ten features."""

    def __init__(self) -> None:
        super().__init__()
        self.hidden = nn.Linear(10, 20)
        self.relu = nn.ReLU()
        self.output = nn.Linear(20, 5)
        self.softmax = nn.Softmax(dim=1)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        """Takes a batch of rows."""
        probabilities: torch.Tensor = self.softmax(self.output(self.relu(self.hidden(x))))
        return probabilities


device = torch.device("cuda" if torch.cuda.is_available() else "cpu")
torch.manual_seed(0)
model = Classifier().to(device)
batch = torch.randn(8, 10)

print(model)
probabilities = model(batch.to(device))
print(probabilities.shape, "on", probabilities.device)
print(probabilities)

# Nothing is moved for you: on a GPU, an input that was left behind is an error.
try:
    model(batch)
except RuntimeError as error:
    print("Error:", error)

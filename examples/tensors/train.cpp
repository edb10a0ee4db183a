// Trains a network of two layers to tell which of three rings a point lies in.
#include <softlane/softlane.h>

#include <iostream>

namespace sl = softlane;

int main() try {
  const sl::Device device{sl::cuda::is_available() ? sl::DeviceType::kCuda : sl::DeviceType::kCpu};
  sl::manual_seed(0);
  const sl::Tensor points = sl::randn({1000, 2}, {.device = device});
  const sl::Tensor distances = (points * points).sum(1);
  const sl::Tensor rings = (distances > 0.8).to(sl::DType::kInt64) + (distances > 2.2);
  const sl::Slice seen{.stop = 700};
  const sl::Slice held_out{.start = 700};

  sl::nn::Sequential model{std::make_shared<sl::nn::Linear>(2, 32),
                           std::make_shared<sl::nn::ReLU>(),
                           std::make_shared<sl::nn::Linear>(32, 3)};
  model.to(device);
  sl::optim::Adam optimizer(model.parameters(), {.lr = 0.05});
  for (int step = 1; step <= 150; ++step) {
    optimizer.zero_grad();
    const sl::Tensor loss = sl::cross_entropy(model(points[seen]), rings[seen]);
    loss.backward();
    optimizer.step();
    if (step % 50 == 0) std::cout << "step " << step << ": " << loss << '\n';
  }

  const sl::NoGrad no_grad;
  const sl::Tensor is_right = model(points[held_out]).argmax(1) == rings[held_out];
  const double accuracy = is_right.to(sl::DType::kFloat32).mean().item();
  std::cout << "Held-out accuracy: " << 100 * accuracy << "%, on " << device << '\n';
  return accuracy >= 0.96 ? 0 : 1;
} catch (const std::exception& error) {
  std::cerr << error.what() << '\n';
  return 1;
}

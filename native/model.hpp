// Loads a model file, resizes frames as its card specifies, and runs its graph on the CPU.
#pragma once

#include <onnxruntime_cxx_api.h>

#include <algorithm>
#include <array>
#include <cmath>
#include <nlohmann/json.hpp>
#include <opencv2/imgproc.hpp>
#include <stdexcept>
#include <string>

class Model {
 public:
  static constexpr int kFormatVersion = 5;

  Model(const Ort::Env& env, const std::string& path)
      : session_(env, path.c_str(), Ort::SessionOptions{}) {
    Ort::AllocatorWithDefaultOptions allocator;
    const auto text =
        session_.GetModelMetadata().LookupCustomMetadataMapAllocated("ood_edge", allocator);
    if (!text) throw std::runtime_error("it is not an ood-edge model");
    const auto card = nlohmann::json::parse(text.get());
    if (card.at("format_version") > kFormatVersion)
      throw std::runtime_error("its format is newer than this program");
    if (card.at("target") != "cpu")
      throw std::runtime_error("it was made for a GPU, and this program runs on the CPU");
    const auto& resize = card.at("resize");
    if (resize.contains("white") && !resize["white"].is_null() && resize["white"] != 65535)
      throw std::runtime_error("it is for 10- to 14-bit data, which this program does not scale");
    if (resize.value("method", "area") != "area")
      throw std::runtime_error("it needs a paper's bicubic resize, which this program lacks");
    size_ = {resize.at("width"), resize.at("height")};
    halve_from_ = std::max(resize.at("halve_from").get<int>(), 2);
    crop_ = resize.at("crop").get<std::array<double, 4>>();
  }

  float Score(const cv::Mat& bgr) {
    cv::Mat rgb;
    cv::cvtColor(Resize(bgr), rgb, cv::COLOR_BGR2RGB);
    const std::array<int64_t, 4> shape{1, size_.height, size_.width, 3};
    const auto memory = Ort::MemoryInfo::CreateCpu(OrtArenaAllocator, OrtMemTypeDefault);
    const auto image = Ort::Value::CreateTensor<uint8_t>(memory, rgb.data, rgb.total() * 3,
                                                         shape.data(), shape.size());
    const char *input = "image", *output = "score";
    return *session_.Run(Ort::RunOptions{}, &input, &image, 1, &output, 1)[0].GetTensorData<float>();
  }

 private:
  // Implements the crop and resize in docs/model-file.md.
  cv::Mat Resize(const cv::Mat& frame) const {
    cv::Mat image = frame(ComputeCropRange(crop_[1], crop_[3], frame.rows),
                          ComputeCropRange(crop_[0], crop_[2], frame.cols));
    while (image.rows >= halve_from_ * size_.height && image.cols >= halve_from_ * size_.width) {
      const cv::Size half{image.cols / 2, image.rows / 2};
      image = ScaleImage(image({{0, 0}, half * 2}), half, cv::INTER_AREA);
    }
    const cv::Size downscaled{std::min(image.cols, size_.width),
                              std::min(image.rows, size_.height)};
    return ScaleImage(ScaleImage(image, downscaled, cv::INTER_AREA), size_, cv::INTER_CUBIC);
  }

  static cv::Range ComputeCropRange(double start_fraction, double end_fraction, int length) {
    const int start = std::min(static_cast<int>(start_fraction * length + 0.5), length - 1);
    return {start, std::max(static_cast<int>(end_fraction * length + 0.5), start + 1)};
  }

  static cv::Mat ScaleImage(const cv::Mat& image, cv::Size size, int interpolation) {
    cv::Mat scaled;
    cv::resize(image, scaled, size, 0, 0, interpolation);
    return scaled;
  }

  Ort::Session session_;
  cv::Size size_;
  int halve_from_;
  std::array<double, 4> crop_;  // left, top, right and bottom, as fractions of the frame size
};

# The C++ scorer, for devices without Python. See docs/native.md.
cmake_minimum_required(VERSION 3.18)
project(ood_edge LANGUAGES CXX)

if(NOT CMAKE_BUILD_TYPE)
  set(CMAKE_BUILD_TYPE Release)
endif()

find_package(OpenCV REQUIRED COMPONENTS core imgproc imgcodecs videoio)
find_package(nlohmann_json 3.9 REQUIRED)

# Found by its files, since the official archives and the distributions lay it out differently.
find_path(ONNXRUNTIME_INCLUDE_DIR onnxruntime_cxx_api.h REQUIRED
  PATH_SUFFIXES onnxruntime onnxruntime/core/session)
find_library(ONNXRUNTIME_LIBRARY onnxruntime REQUIRED)

add_executable(ood-edge-score native/main.cpp)
target_compile_features(ood-edge-score PRIVATE cxx_std_17)
target_compile_options(ood-edge-score PRIVATE -Wall -Wextra)
target_include_directories(ood-edge-score SYSTEM PRIVATE ${ONNXRUNTIME_INCLUDE_DIR})
target_link_libraries(ood-edge-score PRIVATE
  ${OpenCV_LIBS} nlohmann_json::nlohmann_json ${ONNXRUNTIME_LIBRARY})
set_target_properties(ood-edge-score PROPERTIES INSTALL_RPATH_USE_LINK_PATH ON)
install(TARGETS ood-edge-score)

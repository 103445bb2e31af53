# One library for each layer. Dependencies point one way:
# engine -> models -> layers -> checkpoint, distributed -> ops -> kernels -> runtime -> core.

fulmen_add_layer(core GLOB core/*.cpp DEPENDS Threads::Threads)
target_compile_features(fulmen_core PUBLIC cxx_std_20)
target_include_directories(fulmen_core PUBLIC "$<BUILD_INTERFACE:${PROJECT_SOURCE_DIR}/include>"
                                              "$<INSTALL_INTERFACE:${CMAKE_INSTALL_INCLUDEDIR}>")

fulmen_add_layer(runtime GLOB runtime/*.cpp DEPENDS fulmen_core)

fulmen_add_layer(cpu GLOB kernels/cpu/*/*.cpp DEPENDS fulmen_core)
target_include_directories(fulmen_cpu SYSTEM PRIVATE "${FULMEN_HIGHWAY_INCLUDE_DIR}")
target_compile_options(fulmen_cpu PRIVATE -O3)

fulmen_add_layer(ops GLOB ops/*.cpp ops/*/*.cpp DEPENDS fulmen_cpu fulmen_runtime)
target_compile_definitions(fulmen_ops PRIVATE FULMEN_VERSION="${PROJECT_VERSION}")

if(FULMEN_HAS_CUDA)
  file(GLOB cuda_runtime CONFIGURE_DEPENDS runtime/cuda/*.cpp)
  target_sources(fulmen_runtime PRIVATE ${cuda_runtime})
  target_link_libraries(fulmen_runtime PRIVATE CUDA::cudart_static)
  target_compile_definitions(fulmen_runtime PUBLIC "$<BUILD_INTERFACE:FULMEN_HAS_CUDA=1>")

  fulmen_kernel_sources(cuda_kernels generic)
  fulmen_add_layer(cuda SOURCES ${cuda_kernels} DEPENDS fulmen_runtime)
  fulmen_configure_cuda_target(fulmen_cuda "${FULMEN_GENERIC_GENCODE}")

  fulmen_kernel_sources(sm80_kernels sm80)
  fulmen_add_layer(sm80 SOURCES ${sm80_kernels} DEPENDS fulmen_cuda)
  fulmen_configure_cuda_target(fulmen_sm80 "${FULMEN_SM80_GENCODE}")
  target_link_libraries(fulmen_ops PUBLIC fulmen_sm80)
endif()

if(FULMEN_HAS_SM90)
  fulmen_kernel_sources(sm90_kernels sm90)
  fulmen_add_layer(sm90 SOURCES ${sm90_kernels} DEPENDS fulmen_cuda)
  fulmen_configure_cuda_target(fulmen_sm90 "${FULMEN_SM90_GENCODE}")
  target_link_libraries(fulmen_ops PUBLIC fulmen_sm90)
  target_compile_definitions(fulmen_runtime PUBLIC "$<BUILD_INTERFACE:FULMEN_HAS_SM90=1>")
endif()

fulmen_add_layer(checkpoint GLOB checkpoint/*.cpp DEPENDS fulmen_ops)
target_include_directories(fulmen_checkpoint SYSTEM PRIVATE "${FULMEN_JSON_INCLUDE_DIR}")

fulmen_add_layer(distributed GLOB distributed/*.cpp DEPENDS fulmen_ops ${CMAKE_DL_LIBS})
fulmen_add_layer(layers GLOB layers/*.cpp DEPENDS fulmen_checkpoint fulmen_distributed)
fulmen_add_layer(models GLOB models/*.cpp models/drafters/*.cpp DEPENDS fulmen_layers)
# These only declare and queue, and compile in half the time.
foreach(layer checkpoint layers models)
  target_compile_options(fulmen_${layer} PRIVATE $<$<CONFIG:Release>:-O1>)
endforeach()
fulmen_add_layer(engine GLOB engine/*.cpp engine/*/*.cpp DEPENDS fulmen_models)

# What programs link.
add_library(fulmen INTERFACE)
add_library(fulmen::fulmen ALIAS fulmen)
target_link_libraries(fulmen INTERFACE fulmen_engine)
